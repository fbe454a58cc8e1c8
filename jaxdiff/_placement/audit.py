"""`check_placement`: the checks of `jaxdiff.jit`, as a report."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.depth import within_recursion_limit
from jaxdiff._core.report import Report
from jaxdiff._placement.check import Checker
from jaxdiff._placement.devices import DeviceOption
from jaxdiff._placement.findings import allowed_kinds
from jaxdiff._placement.jitted import Jitted
from jaxdiff._placement.models import set_aside, with_settings


def check_placement(
    fun: Callable[..., Any],
    *,
    device: DeviceOption = None,
    allow: str | Iterable[str] = (),
    **jit_options: Any,
) -> Callable[..., Report]:
    """Returns a function that reports what `jaxdiff.jit` would reject, and its warnings.

    It only traces `fun`: nothing is compiled, run or donated.

    | Kind | Fault |
    |---|---|
    | `host_argument` | An argument holds an array of NumPy or another host library. |
    | `host_constant` | The function closes over such an array, or makes one while tracing. |
    | `wrong_device` | An array, a ref or the mesh of `jax.set_mesh` is not on `device`. |
    | `host_memory` | An array is in pinned or unpinned host memory. |
    | `transfer` | The function or its shardings send a value to the host or off `device`. |
    | `missing_device` | `device` names a platform that JAX does not have. |
    | `deleted_buffer` | An array has been donated or deleted. |
    | `donated_twice` | One call donates a buffer and also passes it a second time. |
    | `callback` | The function uses `pure_callback` or `io_callback`. |
    | `debug_callback` | It uses `jax.debug.print` or `jax.debug.callback`. This is a warning. |

    An installed package's own constants of up to 128 kB, and its callbacks that can only raise,
    are warnings too. An array that you give to a package, or that its object held before tracing,
    is yours, unless it lies in the static part of a pytree. Your own project never counts as such
    a package if it is installed from a local directory, or itself calls for the check.

    On the CPU, two `jax.device_put` calls on one NumPy array can share its memory. Donating them
    is reported here, although `jaxdiff.jit` lets it run. `to_device` copies, which avoids this.

    Args:
        fun: The function to check. If it is jitted already, its own options count too,
            unless you give others here.
        device: Where arrays belong, as for `jaxdiff.jit`.
        allow: The finding kinds to leave out.
        **jit_options: Options of `jax.jit`, such as `static_argnums` and `donate_argnums`.

    Returns:
        A function that takes the arguments of `fun`, or `jax.ShapeDtypeStruct` in their place,
        and returns a `Report`. An argument may be a whole Equinox or Flax NNX model.

    Examples:
        >>> weights = np.ones(3)
        >>> report = jd.check_placement(lambda x: x * weights)(jnp.ones(3))
        >>> report.findings[0].message
        'a NumPy array, float64[3] (24 B), is used in traced code.'
    """
    inner: Any = fun
    bound: tuple[Any, ...] = ()
    if isinstance(fun, types.MethodType) and isinstance(fun.__func__, jax.stages.Wrapped):
        inner, bound = fun.__func__, (fun.__self__,)
    if isinstance(inner, Jitted):
        own = inner._checker
        device = own.device if device is None else device
        allow = own.allow | allowed_kinds(allow)
        checker = Checker(own.fun, device, allow, _merged(own.options, jit_options))
    else:
        options = _merged(compat.argument_options(inner), jit_options)
        checker = Checker(inner, device, allow, options)

    @functools.cache
    def for_models() -> Checker:
        return Checker(with_settings(checker.fun), checker.device, checker.allow, checker.options)

    @functools.wraps(fun, updated=())
    def check(*args: Any, **kwargs: Any) -> Report:
        with within_recursion_limit("check_placement"):
            args = (*bound, *args)
            if not (call := set_aside(args, kwargs, compat.static_arguments(checker.jitted))):
                return checker.report(args, kwargs)
            return for_models().report(*call)

    return check


def _merged(inherited: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Positions and names describe the same arguments, so giving either replaces both."""
    replaced = {name.partition("_arg")[0] for name in given}
    return {k: v for k, v in inherited.items() if k.partition("_arg")[0] not in replaced} | given
