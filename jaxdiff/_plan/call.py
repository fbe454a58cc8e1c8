"""A user's call, as a function of its arrays alone."""

import re
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax

from jaxdiff._core import compat
from jaxdiff._core.arguments import NEEDS_VALUES, Arguments, differentiated, is_array, is_float
from jaxdiff._core.depth import within_recursion_limit
from jaxdiff._core.ir import Program, Scope, replaced, scopes
from jaxdiff._core.source import Location, calling_line, unwrapped
from jaxdiff._plan.modes import Arrays, Function
from jaxdiff._plan.naming import defined_at


class Call:
    """Traces `fun(*args, **kwargs)`, and any transformation of it, on types alone.

    Attributes:
        scope: The function's program, whose inputs are the traced leaves of the arguments.
        active: Which of those inputs are differentiated.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Sequence[int],
        has_aux: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._fun, self._has_aux = fun, has_aux
        self._arguments = Arguments(fun, ((), ()), args, kwargs)
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        moving = differentiated("plan", argnums, args, kwargs)
        abstract = [isinstance(x, jax.ShapeDtypeStruct) for x in self._leaves]
        # Under `jax.grad`, Python may use an array that is not differentiated as a mask or a shape.
        for arrays in list(map(is_array, self._leaves)), abstract:
            self._traced = [a or b for a, b in zip(moving, arrays, strict=True)]
            self.active = tuple(compress(moving, self._traced))
            try:
                with within_recursion_limit("plan"):
                    self.scope = self.trace(lambda fun, primals: fun(*primals))
                return
            except NEEDS_VALUES as error:
                failure = error
        raise TypeError(
            "plan: the function's Python code needs the value of an array, but a plan runs "
            "nothing and knows only shapes, as under jax.jit. Use lax.cond or jnp.where for a "
            "branch, and pass sizes and options as Python values. JAX's error above has the line."
        ) from failure

    def trace(self, transform: Callable[[Function, Arrays], Any]) -> Scope:
        """Traces `transform(fun, primals)`, where `fun` returns the results that count."""

        def transformed(*arrays: Any) -> Any:
            def fun(*moving: Any) -> list[Any]:
                inputs = replaced(arrays, self.active, moving)
                leaves = replaced(self._leaves, self._traced, inputs)
                args, kwargs = jax.tree.unflatten(self._tree, leaves)
                return self._results(self._fun(*args, **kwargs))

            return transform(fun, list(compress(arrays, self.active)))

        return Scope(Program.of(jax.make_jaxpr(transformed)(*compress(self._leaves, self._traced))))

    def derivative(self, transform: Callable[[Function, Arrays], Any]) -> Scope:
        """As `trace`, but raises for an escaped tracer, which JAX notices only as it runs."""
        root = self.trace(transform)
        outer = {id(x.constant) for x in self.scope.program.variables.values()}
        for scope in scopes(root):
            program = scope.program
            read = (*(x for step in program.steps for x in step.operands), *program.outputs)
            for value in (node.constant for node in read):
                if not isinstance(value, jax.core.Tracer) or id(value) in outer:
                    continue
                # Only a `jit` or `vmap` around the plan has any business among the constants.
                if scope.caller or compat.has_escaped(value) or compat.is_differentiated(value):
                    raise jax.errors.UnexpectedTracerError("A rule closes over a traced value.")
        return root

    def argument_names(self) -> list[str]:
        """The name of the argument that each input of the program is a leaf of."""
        paths = map(self._arguments.path, compress(range(len(self._leaves)), self._traced))
        return [re.split(r"[.\[]", path, maxsplit=1)[0] for path in paths]

    def function(self) -> tuple[str, Location | None]:
        """The function's name, and its definition or else the line that asks for the plan."""
        fun = unwrapped(self._fun)
        return str(getattr(fun, "__name__", type(fun).__name__)), defined_at(fun) or calling_line()

    def _results(self, output: Any) -> list[Any]:
        if self._has_aux:
            if not isinstance(output, tuple | list) or len(output) != 2:
                got = "an array" if is_array(output) else f"a {type(output).__name__}"
                size = f" of length {len(output)}" if isinstance(output, tuple | list) else ""
                raise TypeError(
                    "plan: with has_aux=True the function must return a pair, (result, aux), but "
                    f"it returned {got}{size}. Return a pair, or leave has_aux out."
                )
            output = output[0]
        leaves = jax.tree.leaves(output)
        for leaf in leaves:
            if not is_array(leaf) and not isinstance(leaf, int | float | complex):
                raise TypeError(
                    f"plan: the function's result holds a {type(leaf).__name__}, which is not an "
                    "array. Return (result, aux) and set has_aux=True."
                )
        if not (results := list(filter(is_float, leaves))):
            raise TypeError(
                "plan: the function returns no float or complex array, so there is nothing to "
                "differentiate. Return the loss as a float."
            )
        return results
