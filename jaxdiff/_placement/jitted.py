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
    an installed package makes for itself.

    Args:
        fun: The function to compile. Without it, the result is a decorator.
        device: Where arrays belong: a device, a sequence of devices, a platform name, or a
            sharding for its devices. `None` accepts every device of the default backend.
            Arguments that lie elsewhere are rejected, never moved.
        allow: The finding kinds to let through, such as `["host_constant"]`.
        **jit_options: Options of `jax.jit`, such as `static_argnums` and `donate_argnums`.

    Returns:
        The compiled function, with `lower`, `trace`, `eval_shape` and `clear_cache`.

    Examples:
        >>> double = jd.jit(lambda x: 2 * x)
        >>> double(jd.to_device(np.arange(3.0)))
        Array([0., 2., 4.], dtype=float32)
    """
    device, allow = validated(device), allowed_kinds(allow)
    if fun is ...:
        return lambda fun: Jitted(fun, device, allow, jit_options)
    return Jitted(fun, device, allow, jit_options)
