"""Checks one call, and traces the loss and its gradient as functions of the arguments' arrays."""

import cmath
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.arguments import NEEDS_VALUES, Arguments, differentiated, is_array, is_float
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Program, Scope, all_steps, evaluate, replaced
from jaxdiff._explain.rewrite import Rewriter


class Loss:
    """A loss and its gradient, as programs without side effects.

    Attributes:
        operands: What both programs take.
        paths: The place of each operand in the arguments.
        moving: Whether each operand is differentiated.
        forward: Returns the value. Its steps are marked.
        gradient: Returns the value, then the gradient of each moving operand.
        gives_up: Whether a NaN has stopped a solver, so that the value means nothing.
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
        moving = differentiated("explain", argnums, args, kwargs)
        self.has_aux = has_aux
        self.fails_only_compiled = self.gives_up = False
        # A derivative rule may write to a ref, which the loss's own program does not show.
        leaves = [_copied(x) if isinstance(x, jax.Ref) else x for x in leaves]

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
        except (*NEEDS_VALUES, TypeError):
            # An eager `jax.grad` lets Python read the other arguments, as a mask or as a shape.
            # That runs part of the function, which must not donate or change them.
            leaves = [x if m else _copied(x) for m, x in zip(moving, leaves, strict=True)]
            floats = [
                m or (_is_data(x) and is_float(x)) for m, x in zip(moving, leaves, strict=True)
            ]
            try:
                with jax.ensure_compile_time_eval():
                    try:
                        jaxpr = trace(floats)
                    except (*NEEDS_VALUES, TypeError):
                        jaxpr = trace(moving)
            except NEEDS_VALUES as error:
                raise TypeError(
                    "explain: the function reads a differentiated value in Python, as in "
                    "`if x > 0` or `float(x)`, so it cannot be traced. Use jnp.where or lax.cond "
                    "there, as jax.jit would need. The error above names the line."
                ) from error
        self.rewriter = Rewriter()
        marked = self.rewriter(self._pure(jaxpr), mark=True)
        self._source = Program.of(marked)
        self.forward = Scope(Program.of(self.rewriter(marked)))
        self.refusal: Exception | None = None
        try:
            self.gradient = self.differentiated(self)
        except (NotImplementedError, TypeError, ValueError) as error:
            self.gradient, self.refusal = self.forward, error

    def __call__(self, *operands: Any) -> jax.Array:
        return evaluate(self._source, operands)[0]

    def differentiated(self, loss: Callable[..., jax.Array]) -> Scope:
        """The program that gives the value and the gradient of a function of the operands."""

        def both(*operands: Any) -> Any:
            return jax.value_and_grad(loss, [i for i, m in enumerate(self.moving) if m])(*operands)

        return Scope(Program.of(self.rewriter(jax.make_jaxpr(both)(*self.operands))))

    def moved(self, steps: Sequence[Any]) -> list[Any]:
        """The operands, with a step added to each that is differentiated."""

        def add(x: jax.Array, step: Any) -> Any:
            moved = np.asarray(np.asarray(x) + step, x.dtype)
            return jax.device_put(moved, x.sharding) if x.committed else moved

        new = map(add, compress(self.operands, self.moving), steps)
        return replaced(self.operands, self.moving, new)

    def _pure(self, jaxpr: Any) -> Any:
        """Turns refs into values, so that every run starts alike and the user's stay untouched."""
        program = Program.of(jaxpr)
        if not any(x.is_ref for x in program.variables.values()):
            return jaxpr
        held = [x[...] for x in program.lift(lambda x: isinstance(x, jax.Ref))]
        self.operands = [x[...] if isinstance(x, jax.Ref) else x for x in self.operands]

        def on_copies(*operands: Any) -> list[Any]:
            pairs = zip(program.inputs, (*operands, *held), strict=True)
            return evaluate(program, [jax.new_ref(x) if node.is_ref else x for node, x in pairs])

        closed = jax.make_jaxpr(on_copies)(*self.operands)
        rules = (step for step in all_steps(program) if isinstance(step.control, Custom))
        if any(x.is_ref for step in rules for x in step.operands):
            return closed  # A rule may write to the ref that it is given.
        return compat.without_refs(closed)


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


def _is_data(x: Any) -> bool:
    """Host scalars stay static, as in `jax.grad`, unless they might be the fault."""
    if isinstance(x, float | complex | np.number):
        return not cmath.isfinite(x)
    return is_array(x) or isinstance(x, jax.Ref)


def _copied(x: Any) -> Any:
    if isinstance(x, jax.Ref):
        return jax.new_ref(x[...])
    return x.copy() if isinstance(x, jax.Array) else x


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
