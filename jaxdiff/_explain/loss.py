"""Checks one call, and traces the function and its derivative on the arguments' arrays."""

import cmath
import contextlib
import copy
import functools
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
from jaxdiff._core.inner import Repair, repairing
from jaxdiff._core.ir import Program, Scope, all_steps, evaluate, replaced
from jaxdiff._explain import state
from jaxdiff._explain.interpreter import runner
from jaxdiff._explain.recording import recorded
from jaxdiff._explain.rewrite import Rewriter
from jaxdiff._safe import safe

MODES = ("grad", "value", "jvp", "hessian")


class Loss:
    """A function and its derivative, as programs without side effects.

    Attributes:
        mode: One of `MODES`, or "step": the value of one real run, where only new faults count.
        operands: What both programs take.
        paths: The place of each operand in the arguments.
        moving: Whether each operand is differentiated.
        source: Returns the values, and can be differentiated. Its steps are marked.
        forward: The same, for running.
        gradient: Returns the values, and then the derivatives that the mode has.
        count: How many values there are.
        labels: The name of each output of `gradient`. A scalar loss has none.
        gives_up: Whether a NaN has stopped a solver, so that the value means nothing.
        runner: Makes a function of a program, which runs in the way that has shown the fault.
        refusal: Why JAX cannot differentiate the loss, if so. Then `gradient` is `forward`.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Sequence[int],
        has_aux: bool,
        mode: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._again = functools.partial(Loss, fun, argnums, has_aux, mode, args, kwargs)
        self.has_aux, self.mode = has_aux, mode
        self.is_scalar, self.has_derivative = (
            mode in ("grad", "hessian"),
            mode not in ("value", "step"),
        )
        self.gives_up, self.runner = False, runner
        self.labels: list[str | None] = [None]
        self.rewriter = Rewriter()
        marked = self.rewriter(self._pure(self._traced(fun, argnums, args, kwargs)), mark=True)
        self.source = Program.of(marked)
        self.gradient = self.forward = Scope(Program.of(self.rewriter(marked)))
        self.count = len(self.labels)
        leaves = list(compress(self.paths, self.moving))
        self.labels += self.labels if mode == "jvp" else leaves * (2 if mode == "hessian" else 1)
        self.refusal: Exception | None = None
        try:
            self.gradient = self._differentiated(self) if self.has_derivative else self.forward
        except (NotImplementedError, TypeError, ValueError) as error:
            self.refusal = error

    def _traced(
        self, fun: Any, argnums: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        arguments = Arguments(fun, ((), ()), args, kwargs)
        leaves = jax.tree.leaves((args, kwargs))
        for i, leaf in enumerate(leaves):
            _check_leaf(leaf, arguments, i)
        moving = differentiated("explain", argnums if self.has_derivative else (), args, kwargs)
        # A derivative rule may write to a ref, which the loss's own program does not show.
        leaves = [_copied(x) if isinstance(x, jax.Ref) else x for x in leaves]

        def trace(traced: list[bool], on_values: bool = False) -> Any:
            def values(*operands: Any) -> list[Any]:
                given = replaced(leaves, traced, operands)
                call = state.rebuilt((args, kwargs), given)
                result = _main(fun(*call[0], **call[1]), self.has_aux)
                if self.is_scalar:
                    return [_scalar(result)]
                call = ((), {}) if self.has_derivative else call
                self.labels = list(state.output_paths(fun, result, call, given))
                return state.outputs(result, call, given)

            chosen = [i for i, t in enumerate(traced) if t]
            self.operands = [_array(leaves[i]) for i in chosen]
            self.paths = [arguments.path(i) for i in chosen]
            self.moving = [moving[i] for i in chosen]
            if not on_values:
                return jax.make_jaxpr(values)(*self.operands)
            # Each must be an object of its own, and a ref is about to change.
            return recorded(values, list(map(_copied, self.operands)))

        by_jit = _traced_by_jit(fun, args, kwargs)
        data = [
            moving[i] or _is_data(x) or (arguments.path(i) in by_jit and core.valid_jaxtype(x))
            for i, x in enumerate(leaves)
        ]
        if self.mode == "step" and not compat.is_jitted(fun):  # It may store what it computes.
            return trace(data, on_values=True)
        try:
            return trace(data)
        except (*NEEDS_VALUES, TypeError):
            if not self.has_derivative:
                return trace(data, on_values=True)
        # An eager `jax.grad` lets Python read the other arguments, as a mask or as a shape. That
        # runs part of the function, which must not donate or change them.
        leaves = [x if m else _copied(x) for m, x in zip(moving, leaves, strict=True)]
        floats = [d and is_float(x) for d, x in zip(data, leaves, strict=True)]
        with contextlib.suppress(*NEEDS_VALUES, TypeError):
            return trace(floats)
        try:
            with jax.ensure_compile_time_eval():
                with contextlib.suppress(*NEEDS_VALUES, TypeError):
                    return trace(floats)
                return trace(moving)
        except NEEDS_VALUES as error:
            raise TypeError(
                "explain: the function reads a differentiated value in Python, as in "
                "`if x > 0` or `float(x)`, so it cannot be traced. Use jnp.where or lax.cond "
                "there, as jax.jit would need. The error above names the line."
            ) from error

    def __call__(self, *operands: Any) -> list[Any]:
        return evaluate(self.source, operands)

    def _first_order(self, fun: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
        positions = [i for i, m in enumerate(self.moving) if m]
        value, gradient = jax.value_and_grad(lambda *xs: fun(*xs)[0], positions)(*operands)
        return [value, *gradient]

    def _differentiated(self, fun: Callable[..., list[Any]]) -> Scope:
        """The program that gives the values and the derivatives of a function of the operands."""

        def both(*operands: Any) -> list[Any]:
            if self.mode == "grad":
                return self._first_order(fun, operands)

            def moved(*xs: Any) -> list[Any]:
                given = replaced(operands, self.moving, xs)
                return self._first_order(fun, given) if self.is_scalar else fun(*given)

            # Whatever entry of a Jacobian is not finite spoils its product with a full vector.
            xs = list(compress(operands, self.moving))
            values, tangents = jax.jvp(moved, xs, list(map(_uneven, xs)))
            return [*values, *tangents[self.is_scalar :]]

        return Scope(Program.of(self.rewriter(jax.make_jaxpr(both)(*self.operands))))

    def with_safe(self) -> "Loss":
        """The same with `safe` around the function, or around those that it differentiates."""
        if not self.has_derivative:
            with repairing(Repair(safe, values=True)):
                return self._again()
        repaired = copy.copy(self)
        repaired.gradient = self._differentiated(safe(self))
        return repaired

    def contracted(self) -> "Loss":
        """A scalar, whose gradient is wrong if this mode's last derivative is."""

        def total(*operands: Any) -> Any:
            parts = self._first_order(self, operands)[1:] if self.is_scalar else self(*operands)
            with jax.numpy_dtype_promotion("standard"):
                return sum((jnp.sum(_uneven(y) * y).real for y in parts), jnp.zeros((), "float32"))

        positions = [i for i, m in enumerate(self.moving) if m]
        return Loss(total, positions, False, "grad", self.operands, {})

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


def _traced_by_jit(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[str]:
    """The paths that a `jit` takes at run time. As constants they would be rounded differently."""
    if not compat.argument_options(fun):
        return set()
    traced = Arguments(fun, compat.static_arguments(fun), args, kwargs)
    return set(map(traced.path, range(len(traced.leaves))))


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


def _uneven(x: Any) -> Any:
    """An array like `x`, with no symmetry that could hide a fault."""
    entries = 0.75 + np.sin(np.arange(np.size(x)) + 1.0).reshape(np.shape(x)) / 4
    return jnp.full_like(x, 1) * entries.astype(jax.typeof(x).dtype)


def _main(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            "explain: with has_aux=True the function must return a pair (value, aux), got "
            f"{_describe(result)}."
        )
    return result[0] if has_aux else result


def _scalar(result: Any) -> Any:
    if not core.valid_jaxtype(result):
        raise TypeError(
            f"explain: the function must return a real scalar, got {_describe(result)}. If that "
            "is (value, aux), pass has_aux=True. For any outputs, pass mode='value' or 'jvp'."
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
