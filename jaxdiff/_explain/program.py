"""Checks one call, and traces the loss and its gradient as functions of the arguments' arrays."""

import cmath
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdiff import _compat
from jaxdiff._explain.rewrite import Rewriter
from jaxdiff._jaxpr.evaluate import evaluate
from jaxdiff._jaxpr.walk import Scope
from jaxdiff._placement.arguments import Arguments
from jaxdiff._rule.traced import is_inexact, replaced

# XLA's time grows faster than the program. Beyond so many equations, one at a time is quicker.
LONG = 2000

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Program:
    """A loss and its gradient, as jaxprs without side effects.

    Attributes:
        operands: What both jaxprs take.
        paths: The place of each operand in the arguments.
        moving: Whether each operand is differentiated.
        forward: Returns the value. Its equations are marked.
        gradient: Returns the value, then the gradient of each moving operand.
        refusal: Why JAX cannot differentiate the loss, if so. Then `gradient` is `forward`.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Sequence[int],
        has_aux: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        arguments = Arguments(fun, ((), ()), args, kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        for i, leaf in enumerate(leaves):
            _check_leaf(leaf, arguments, i)
        moving = _moving(args, argnums)
        moving += [False] * (len(leaves) - len(moving))

        def trace(traced: list[bool]) -> Any:
            def loss(*values: Any) -> Any:
                args, kwargs = jax.tree.unflatten(tree, replaced(leaves, traced, values))
                return _scalar(fun(*args, **kwargs), has_aux)

            chosen = [i for i, t in enumerate(traced) if t]
            self.operands = [_array(leaves[i]) for i in chosen]
            self.paths = [arguments.path(i) for i in chosen]
            self.moving = [moving[i] for i in chosen]
            return jax.make_jaxpr(loss)(*self.operands)

        try:
            jaxpr = trace([m or _is_data(x) for m, x in zip(moving, leaves, strict=True)])
        except (*_NEEDS_VALUES, TypeError):
            # An eager `jax.grad` lets Python read the other arguments, as a mask or as a shape.
            try:
                with jax.ensure_compile_time_eval():
                    jaxpr = trace(moving)
            except _NEEDS_VALUES as error:
                raise TypeError(
                    "explain: the function reads a differentiated value in Python, as in "
                    "`if x > 0` or `float(x)`, so it cannot be traced. Use jnp.where or lax.cond "
                    "there, as jax.jit would need. The error above names the line."
                ) from error
        self.rewriter = Rewriter()
        self.forward = Scope.of(self.rewriter(self._pure(jaxpr), mark=True))
        self.refusal: Exception | None = None
        try:
            self.gradient = self.differentiated(self.loss)
        except (NotImplementedError, TypeError, ValueError) as error:
            self.gradient, self.refusal = self.forward, error

    def loss(self, *operands: Any) -> jax.Array:
        return evaluate(self.forward, operands)[0]

    def differentiated(self, loss: Callable[..., jax.Array]) -> Scope:
        """The program that gives the value and the gradient of a function of the operands."""

        def both(*operands: Any) -> Any:
            return jax.value_and_grad(loss, [i for i, m in enumerate(self.moving) if m])(*operands)

        return Scope.of(self.rewriter(jax.make_jaxpr(both)(*self.operands)))

    def run(self, scope: Scope) -> list[jax.Array]:
        """Runs a program of the operands, compiled as a whole unless it is long."""
        if is_long(scope):
            return evaluate(scope, self.operands)
        return jax.jit(lambda *operands: evaluate(scope, operands))(*self.operands)

    def _pure(self, jaxpr: Any) -> Any:
        """Turns refs into values, so that every run starts alike and the user's stay untouched."""
        if not any(eqn.effects for eqn in jaxpr.eqns):
            return jaxpr
        scope = Scope.of(jaxpr)
        if not any(isinstance(x, jax.Ref) for x in (*self.operands, *jaxpr.consts)) and not any(
            isinstance(var.aval, jax.ref.AbstractRef) for eqn in jaxpr.eqns for var in eqn.outvars
        ):
            return jaxpr
        refs = [isinstance(x, jax.Ref) for x in self.operands]
        self.operands = [x[...] if ref else x for x, ref in zip(self.operands, refs, strict=True)]
        held = {var: x[...] for var, x in scope.consts if isinstance(x, jax.Ref)}

        def on_copies(*operands: Any) -> list[Any]:
            consts = [(v, jax.new_ref(held[v]) if v in held else x) for v, x in scope.consts]
            copies = [jax.new_ref(x) if ref else x for x, ref in zip(operands, refs, strict=True)]
            return evaluate(Scope(scope.jaxpr, consts), copies)

        return _compat.without_refs(jax.make_jaxpr(on_copies)(*self.operands))


def is_long(scope: Scope) -> bool:
    return len(scope.jaxpr.eqns) > LONG


def _moving(args: Sequence[Any], argnums: Sequence[int]) -> list[bool]:
    if any(not -len(args) <= i < len(args) for i in argnums):
        raise TypeError(
            f"explain: argnums={tuple(argnums)} is out of range for a call with {len(args)} "
            "positional arguments. Pass the differentiated arguments by position."
        )
    chosen = {i % len(args) for i in argnums}
    moving = []
    for i, arg in enumerate(args):
        leaves = jax.tree.leaves(arg) if i in chosen else [None] * len(jax.tree.leaves(arg))
        floats = list(map(_is_float, leaves))
        arrays = [f and _is_array(x) for f, x in zip(floats, leaves, strict=True)]
        # Among options and functions, a Python float is an option too, such as a dropout rate.
        if any(arrays) and not all(floats):
            floats = arrays
        if i in chosen and not any(floats):
            raise TypeError(
                f"explain: argument {i} holds no real or complex floats, so it has no gradient. "
                "Convert it, as in jnp.asarray(x, float), or choose another with `argnums`."
            )
        moving += floats
    return moving


def _check_leaf(leaf: Any, arguments: Arguments, i: int) -> None:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(
            f"explain: {arguments.path(i)} has no value: it is a {type(leaf).__name__}. Call "
            "explain on concrete arrays, outside jit, grad and vmap; the function may use them."
        )
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(
            f"explain: {arguments.path(i)} has been donated or deleted. Keep a copy (jnp.copy) "
            "from before the step that failed, and pass that."
        )


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic) and core.valid_jaxtype(x)


def _is_float(x: Any) -> bool:
    return isinstance(x, float | complex) or (_is_array(x) and is_inexact(x))


def _is_data(x: Any) -> bool:
    """Host scalars stay static, as in `jax.grad`, unless they might be the fault."""
    if isinstance(x, float | complex | np.number):
        return not cmath.isfinite(x)
    return _is_array(x) or isinstance(x, jax.Ref)


def _array(x: Any) -> Any:
    if isinstance(x, jax.Array | jax.Ref):
        return x
    with np.errstate(over="ignore"):  # A float64 that float32 cannot hold is reported as inf.
        return jax.device_put(x)


def _scalar(result: Any, has_aux: bool) -> Any:
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                "explain: with has_aux=True the function must return a pair (value, aux), got "
                f"{_describe(result)}."
            )
        result = result[0]
    if not core.valid_jaxtype(result):
        raise TypeError(
            f"explain: the function must return a real scalar, got {_describe(result)}. If that "
            "is (value, aux), pass has_aux=True."
        )
    aval = jax.typeof(result)
    if aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
        raise TypeError(
            f"explain: the function must return a real scalar, got {_describe(result)}. Reduce "
            "the result to the float that you differentiate, as in f(x).real.sum()."
        )
    return result


def _describe(x: Any) -> str:
    if core.valid_jaxtype(x):
        return f"{jax.typeof(x).dtype}{list(jax.typeof(x).shape)}"
    return "None" if x is None else f"a {type(x).__name__}"
