"""What `minimize` returns."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np


class Status(enum.IntEnum):
    """Why `minimize` stopped. A result's `status` is an integer array of these.

    Attributes:
        CONVERGED: The point passes the test for a minimum. This alone is `success`.
        OUT_OF_STEPS: `max_steps` came first.
        STALLED: No step helps, but the point fails the test. The loss has a plateau, a kink, an
            edge, much noise or a wrong gradient there, or a valley too narrow for the dtype.
        NON_FINITE_START: The start, its loss or its gradient holds NaN or infinity.
    """

    CONVERGED = 0
    OUT_OF_STEPS = 1
    STALLED = 2
    NON_FINITE_START = 3


_MESSAGES = {
    Status.CONVERGED: "Converged: the point passes the test for a minimum.",
    Status.OUT_OF_STEPS: (
        "Out of steps before a minimum was reached. Raise `max_steps`, start again from this "
        "point, or pass a `gtol` that is good enough."
    ),
    Status.STALLED: (
        "Stalled: no step lowers the loss, but the point fails the test for a minimum. On a "
        "plateau, start elsewhere. If the gradient is small, noise is the limit: use float64 or "
        "a larger `gtol`. If not, the loss has a kink, an edge or a wrong gradient here: use "
        "`bounds`, or try jaxdiff.testing.check_grads."
    ),
    Status.NON_FINITE_START: (
        "Non-finite start: the parameters, the loss or its gradient hold NaN or infinity, so no "
        "step was taken. Start inside the loss's domain."
    ),
}


class MinimizeResult(NamedTuple):
    """The outcome of `minimize`. Under `vmap` every field gains the mapped axis.

    Attributes:
        params: The minimum; after a failure the best finite point, or else the start.
        value: The loss there.
        grad: Its gradient, as `jax.grad` gives it; `None` for a leaf that is held fixed. Its
            derivatives are NaN while a bound is active.
        aux: The loss's auxiliary output there, or `None`.
        success: Whether `status` is `Status.CONVERGED`.
        status: Why the run stopped: a `Status`, as an integer array.
        steps: The optimiser's steps. With `optax.MultiSteps`, every call counts.
        evaluations: How often the loss was evaluated. Products with the Hessian do not count, nor
            do the line searches that `optax.MultiSteps` runs and discards.
        resets: How often BFGS started its inverse Hessian afresh; 0 for other optimisers.
        state: The optimiser's state after its last step, which need not have ended at `params`.
            Its derivatives are NaN.
    """

    params: Any
    value: jax.Array
    grad: Any
    aux: Any
    success: jax.Array
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    resets: jax.Array
    state: Any

    @property
    def message(self) -> Any:
        """The status in words, or a list of them for a batch. Read it outside `jit`."""
        return np.array([_MESSAGES[s] for s in Status], object)[
            np.asarray(self.status), ...
        ].tolist()
