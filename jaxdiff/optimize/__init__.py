"""Optimisers and solvers that stay on the device.

**Precision.** `minimize` and `fixed_point` run your function, its derivatives and the optimiser
with matrix products and convolutions at `"highest"` precision, including parts that were jitted or
linearised earlier. A precision that you give one product, or set with
`jax.default_matmul_precision`, is kept, and then needs a `gtol` or `tol` to suit. Products in your
own custom rules may keep JAX's default in the derivatives of `aux` and at second order. On a GPU
that leaves those about three digits, unless you set `jax_default_matmul_precision` to `"highest"`.

**Compilation.** An eager call traces the function anew, so it sees the current value of all that
the function closes over. It compiles only if the traced program has changed. A new array does not
change it, but a new Python number does, unless it is traced as one of `args`.

**Inside `shard_map`,** shards may solve one problem together, or one each. `fixed_point` solves one
over the axes on which `fun` has a collective, as it does in a `vmap` with an `axis_name`. For
`minimize` and `bfgs` it depends on what varies between the shards.

| Parameters | Loss | Result |
|---|---|---|
| Shared | Shared, by `psum` or `pmean` | One problem. |
| Varying | Varying, with no collective | A problem for each shard, with its own steps and status. |
| Shared | Varying | The same in `minimize`. For `bfgs`, `pcast` the parameters first. |
| Varying | With a collective | `ValueError`: optimise outside `shard_map`. |

With `check_vma=False`, any collective in the loss is a `ValueError`. optax's own line searches
cannot solve separate problems, so use `bfgs()`. The progress bar shows the first shard. Masking out
a shard whose `fixed_point` ended on NaN does not keep it from the gradient of a shared parameter.
"""

from jaxdiff.optimize._bfgs import BFGSState, bfgs
from jaxdiff.optimize._fixed_point import FixedPointResult, fixed_point
from jaxdiff.optimize._minimize import minimize
from jaxdiff.optimize._result import MinimizeResult, Status

__all__ = [
    "BFGSState",
    "FixedPointResult",
    "MinimizeResult",
    "Status",
    "bfgs",
    "fixed_point",
    "minimize",
]
