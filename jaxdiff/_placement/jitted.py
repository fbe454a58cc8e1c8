"""`jax.jit`, with every call checked for placement."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, overload

import jax

from jaxdiff._core import compat
from jaxdiff._placement.check import Checker
from jaxdiff._placement.devices import DeviceOption, default_device, validated
from jaxdiff._placement.findings import allowed_kinds


class Jitted:
    """What `jaxdiff.jit` returns. It has the methods of a function jitted by JAX."""

    def __init__(
        self,
        fun: Callable[..., Any],
        device: DeviceOption,
        allow: Iterable[str],
        options: dict[str, Any],
    ) -> None:
        attributes = getattr(fun, "__dict__", {})
        vars(self).update({k: v for k, v in attributes.items() if not hasattr(Jitted, k)})
        functools.update_wrapper(self, fun, updated=())
        self._checker = Checker(fun, device, allow, options)
        finish = _identity if device is None else _anchored
        self._dispatch = compat.dispatcher(self._checker.jitted, self._checker.guard, finish)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._dispatch(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            # The dispatch cache cannot see that two leaves are one buffer, or that a closed-over
            # array has since been deleted. The runtime refuses both, without saying which array.
            if "donat" in str(error) or "deleted" in str(error):
                self._checker.explain_failure(args, kwargs)
            raise

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Checks the call, then traces it without running it."""
        return self._checker.guard(self._checker.jitted.trace, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Checks the call, then lowers it without running it."""
        return self._checker.guard(self._checker.jitted.lower, args, kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """Checks the call, then returns the shapes and dtypes of its result."""
        return self._checker.guard(self._checker.jitted.eval_shape, args, kwargs)

    def clear_cache(self) -> None:
        """Forgets every trace and executable, so the next call is traced and checked anew."""
        compat.clear_dispatcher(self._dispatch)
        self._checker.jitted.clear_cache()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        checker = self._checker
        return Jitted, (checker.fun, checker.device, checker.allow, checker.options)

    def __repr__(self) -> str:
        return f"<jaxdiff.jit of {self._checker.fun!r}>"


def _identity(x: Any) -> Any:
    return x


def _anchored(results: Any) -> Any:
    """Commits the results that are being differentiated away from the default device.

    The backward pass runs after the call has returned, and with nothing committed it would run
    on the default device. The transpose of this step commits the cotangents.
    """

    def anchor(x: Any) -> Any:
        value = compat.untraced(x)
        if isinstance(value, jax.core.Tracer) or not compat.is_differentiated(x):
            return x
        if not isinstance(value, jax.Array) or value.committed:
            return x
        if value.devices() == {default_device()}:
            return x
        return jax.jit(_identity, out_shardings=value.sharding)(x)

    if not any(map(compat.is_differentiated, jax.tree.leaves(results))):
        return results
    return jax.tree.map(anchor, results)


@overload
def jit(
    fun: Callable[..., Any],
    *,
    device: DeviceOption = None,
    allow: str | Iterable[str] = (),
    **jit_options: Any,
) -> Jitted: ...


@overload
def jit(
    *, device: DeviceOption = None, allow: str | Iterable[str] = (), **jit_options: Any
) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    fun: Any = ...,
    *,
    device: DeviceOption = None,
    allow: str | Iterable[str] = (),
    **jit_options: Any,
) -> Any:
    """`jax.jit` that raises `PlacementError` when an array is not on the device.

    It rejects NumPy arrays among the arguments, closed over or made while tracing, also in custom
    derivative rules; arrays on another device or in host memory; deleted buffers; and callbacks.
    Scalars and static arguments pass, and so do the small constants and the error callbacks that
    an installed package makes for itself. `check_placement` lists the kinds of finding.

    The checks run for each new type, shape or sharding of the arguments. They may trace `fun` up
    to three times, with its Python side effects. A NumPy boolean index, or other static data that
    JAX turns into a constant, is reported too: close over a JAX array instead.

    They cannot see:

    - NumPy arrays that never reach the program as arrays, as in `W.sum()` or `W.tolist()`, or
      that `jax.ensure_compile_time_eval` has converted.
    - An array given to JAX or optax before tracing began, as in `optax.scale(W)`, or among the
      residuals of a pullback made outside `fun`.
    - An array that you stored in a package's global state, or that a package computes from an
      attribute of your own non-pytree object. It counts as the package's own.
    - Arguments that an outer `jax.jit`, `scan` or `checkpoint` has converted, the tangents and
      cotangents of an outer `jvp` or `vjp`, and the arguments of `lower(...).compile()`.
    - A `custom_vmap` rule or a package's own derivative rule, if the transformation is outside.
    - Rules that raise when traced, or that only a second derivative of `fun` reaches. Of a
      `symbolic_zeros` rule that accepts all operands at once, only that case is checked.
    - Anything under `jax.disable_jit()`.

    Args:
        fun: The function to compile. Without it, the result is a decorator.
        device: Where arrays belong: a device, a sequence of devices, a platform name, or a
            sharding for its devices. `None` accepts every device of the default backend.
            Arguments that lie elsewhere are rejected, never moved. A call with no committed
            argument runs on the default device if that is accepted, or else on the first that is,
            and so does its backward pass.
        allow: The finding kinds to let through, such as `["host_constant"]`. What an inner
            `jaxdiff.jit` refuses stays refused.
        **jit_options: Options of `jax.jit`, such as `static_argnums` and `donate_argnums`.

    Returns:
        The compiled function, with `lower`, `trace`, `eval_shape` and `clear_cache`. The first
        three make the same checks as a call.

    Examples:
        >>> double = jd.jit(lambda x: 2 * x)
        >>> double(jd.to_device(np.arange(3.0)))
        Array([0., 2., 4.], dtype=float32)
    """
    device, allow = validated(device), allowed_kinds(allow)
    if fun is ...:
        return lambda fun: Jitted(fun, device, allow, jit_options)
    return Jitted(fun, device, allow, jit_options)
