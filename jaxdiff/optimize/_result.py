"""What `minimize` returns."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np


class Status(enum.IntEnum):
    """Why `minimize` stopped. A result's `status` is an integer array of these."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    STALLED = 2
    NON_FINITE_START = 3


_MESSAGES = {
    Status.CONVERGED: "Converged: the gradient is within the tolerance.",
    Status.OUT_OF_STEPS: (
        "Out of steps before the gradient was within the tolerance. Raise `max_steps`, or start "
        "again from this point."
    ),
    Status.STALLED: (
        "Stalled: no step lowers the loss, but the gradient is above the tolerance. If it is "
        "small, rounding is the limit: raise `gtol` or use float64. If not, the loss has a "
        "kink, an edge or a wrong gradient here: try jaxdiff.testing.check_grads."
    ),
    Status.NON_FINITE_START: (
        "Non-finite start: the parameters, the loss or its gradient hold NaN or infinity, so no "
        "step was taken. Start inside the loss's domain."
    ),
}


class MinimizeResult(NamedTuple):
    """The outcome of `minimize`. Under `vmap` every field gains the mapped axis.

    Attributes:
        params: The best finite point, or the start if it was not finite.
        value: The loss there.
        grad: Its gradient, as `jax.grad` gives it; `None` for a leaf that is held fixed.
        aux: The loss's auxiliary output there, or `None`.
        success: Whether `status` is `Status.CONVERGED`.
        status: Why the run stopped: a `Status`, as an integer array.
        steps: The optimiser's steps.
        evaluations: How often the loss was evaluated.
        resets: How often BFGS started its inverse Hessian afresh; 0 for other optimisers.
        state: The optimiser's state after its last step, which need not have ended at `params`.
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
