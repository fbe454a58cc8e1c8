"""The public `custom_vjp`: resolves a call's arguments and binds the traced rule."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun, valid_jaxtype

from jaxdiff._core.compat import is_staging
from jaxdiff._core.key import TraceCache
from jaxdiff._rule.primitives import call
from jaxdiff._rule.traced import TracedRule

T = TypeVar("T")


def set_formula(
    op: "custom_vjp[Any]", choose: Callable[..., Callable[..., Any] | None], replaces: bool = False
) -> None:
    """Tells `safe` what an op computes: `choose(*static_arguments)(*other_arguments)`.

    With `replaces`, the formula is as careful as the op. It takes the op's place in `safe`, and
    where the op is transposed.
    """
    op._formula, op._is_replaced = choose, replaces


class custom_vjp(Generic[T]):
    """Gives a function a hand-written derivative, which then serves every mode and order.

    It is used as `jax.custom_vjp` is, and reverse mode runs `fwd` and `bwd` just as JAX would.
    Forward mode is the transpose of `bwd`, so it needs a `bwd` that is linear in the cotangent;
    any other, even `g + 1`, raises `TypeError` there. So does one that JAX cannot transpose: a
    `while_loop`, a callback, or an iterative solver outside `lax.custom_linear_solve`. Higher
    derivatives differentiate `fwd` and `bwd`: let `fwd` call the decorated function and they use
    the rule too, also inside `scan`.

    The three functions are always traced, and must be pure: eager calls trace and compile once
    for each set of argument shapes, as if the function had a `jax.jit`. They may not close over a
    traced value: pass it as an argument, and return `None` as its cotangent if it needs none.
    `checkify` does not look inside such a function, nor therefore inside jaxdiff's own ops.

    Args:
        fun: The function. Its arguments and results are pytrees of arrays.
        nondiff_argnums: Positions of arguments that are not arrays, such as functions or options.
            `bwd` receives them first. Mutable ones cost a new trace on every call.
        nondiff_argnames: The same, by name.

    Examples:
        >>> @jd.custom_vjp
        ... def log1pexp(x):
        ...     return jnp.logaddexp(0.0, x)
        >>> log1pexp.defvjp(lambda x: (log1pexp(x), x), lambda x, g: (g * jax.nn.sigmoid(x),))
        >>> print(jax.jacfwd(log1pexp)(100.0), jax.hessian(log1pexp)(0.0))
        1.0 0.25
    """

    def __init__(
        self,
        fun: Callable[..., T],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        if not callable(fun):
            raise TypeError(f"custom_vjp: expected a function, got {fun!r}.")
        if not isinstance(nondiff_argnums, Sequence) or not all(
            isinstance(i, int) and i >= 0 for i in nondiff_argnums
        ):
            raise TypeError(
                "custom_vjp: `nondiff_argnums` must be a tuple of non-negative positions, such as "
                f"(0,), got {nondiff_argnums!r}."
            )
        functools.update_wrapper(self, fun, updated=())
        self._name = getattr(fun, "__name__", type(fun).__name__)
        checked = jax.custom_vjp(fun, nondiff_argnums, nondiff_argnames)
        self._cache: TraceCache[tuple[TracedRule, Any]] = TraceCache()
        self.fun = fun
        self.nondiff_argnums = tuple(checked.nondiff_argnums)
        # From the static arguments: the plain formula of one of jaxdiff's own ops, if it has one.
        self._formula: Callable[..., Callable[..., T] | None] | None = None
        self._is_replaced = False
        self.fwd: Callable[..., Any] | None = None
        self.bwd: Callable[..., Any] | None = None

    def defvjp(
        self,
        fwd: Callable[..., tuple[T, Any]],
        bwd: Callable[..., tuple[Any, ...]],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Sets the rule.

        Args:
            fwd: Takes the function's arguments and returns `(result, residuals)`.
            bwd: Takes the non-differentiable arguments, the residuals and the result's cotangent.
                Returns a tuple with one cotangent, or `None`, for each other argument.
            symbolic_zeros: As in JAX, tells `fwd` which arguments are perturbed. The cotangents
                that `bwd` receives are always arrays.
            optimize_remat: As in JAX.
        """
        self.fwd, self.bwd, self._options = fwd, bwd, (symbolic_zeros, optimize_remat)
        self._cache = TraceCache()

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        if self.fwd is None or self.bwd is None:
            raise AttributeError(
                f"`{self._name}` has no derivative rule yet. Call {self._name}.defvjp(fwd, bwd)."
            )
        static, dynamic = self._split(self._positional(args, kwargs))
        leaves, tree = jax.tree.flatten(dynamic)
        self._check_leaves(leaves, dynamic)
        trace = functools.partial(self._trace, static, tree, leaves)
        # The cache spares eager calls a compilation. A new `jit` must see today's closures.
        key = _static_key(tuple(static.values())), tree
        rule, out_tree = trace() if is_staging() else self._cache.get(key, leaves, trace)
        return jax.tree.unflatten(out_tree, call(rule, *leaves))

    def __deepcopy__(self, memo: dict[int, Any]) -> "custom_vjp[T]":
        return self  # As for any function, so that a model which holds one can be copied.

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Rules take positions only, so keywords and defaults are resolved as JAX does."""
        if isinstance(self.fun, functools.partial) and not kwargs:
            return args
        try:
            signature = inspect.signature(self.fun)
        except ValueError:  # A built-in function without one.
            if kwargs:
                raise TypeError(f"`{self._name}` takes its arguments by position.") from None
            return args
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if keyword_only := sorted(bound.kwargs.keys() & kwargs.keys()):
            raise TypeError(
                f"`{self._name}` got the keyword-only arguments {keyword_only}, which a derivative "
                "rule cannot receive. Make them positional parameters."
            )
        return bound.args

    def _split(self, args: tuple[Any, ...]) -> tuple[dict[int, Any], dict[int, Any]]:
        if self.nondiff_argnums and max(self.nondiff_argnums) >= len(args):
            raise TypeError(
                f"`{self._name}` has nondiff_argnums={self.nondiff_argnums}, but got only "
                f"{len(args)} arguments. Positions count from 0."
            )
        static = {i: args[i] for i in self.nondiff_argnums}
        for i, value in static.items():
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                raise TypeError(
                    f"Argument {i} of `{self._name}` is traced, but listed in `nondiff_argnums`. "
                    "Take it off that list, and return None as its cotangent."
                )
        return static, {i: arg for i, arg in enumerate(args) if i not in static}

    def _check_leaves(self, leaves: list[Any], dynamic: dict[int, Any]) -> None:
        if all(map(valid_jaxtype, leaves)):
            return
        for i, arg in dynamic.items():
            for leaf in jax.tree.leaves(arg):
                if not valid_jaxtype(leaf):
                    raise TypeError(
                        f"Argument {i} of `{self._name}` holds a {type(leaf).__name__}, which is "
                        f"not an array. Add {i} to `nondiff_argnums`."
                    )

    def _trace(
        self, static: dict[int, Any], tree: Any, leaves: list[Any]
    ) -> tuple[TracedRule, Any]:
        result_types: list[tuple[Any, list[str]]] = []

        def flat(fun: Callable[..., T], *leaves: Any) -> list[jax.Array]:
            args = static | jax.tree.unflatten(tree, leaves)
            outs, out_tree = jax.tree.flatten(fun(*map(args.get, sorted(args))))
            avals = map(jax.typeof, outs)
            types = out_tree, [f"{aval.dtype}{list(aval.shape)}" for aval in avals]
            if not result_types:
                result_types.append(types)
            elif types != result_types[0]:
                raise TypeError(
                    f"`{self._name}` returns {result_types[0]}, but its forward rule returns "
                    f"{types}. The rule must return a pair: the same result, and the residuals."
                )
            return outs

        @functools.wraps(self.fun, updated=())
        def whole(*args: Any) -> T:
            # Under `vmap` each result must be as batched as the forward rule's. A call's all are.
            code, operands = jaxpr_as_fun(rule.primal), jax.tree.leaves(self._split(args)[1])
            results = call(TracedRule(self._name, code, code, operands), *operands)
            return jax.tree.unflatten(result_types[0][0], results)

        reverse_only: Any = jax.custom_vjp(whole, self.nondiff_argnums)
        reverse_only.defvjp(self.fwd, self.bwd, *self._options)
        plain, with_vjp = (functools.partial(flat, f) for f in (self.fun, reverse_only))
        rule = TracedRule(self._name, plain, with_vjp, leaves)
        rule.source, rule.passes, rule.sees_zeros = self.fun, (self.fwd, self.bwd), self._options[0]
        if self._formula and (formula := self._formula(*static.values())):
            rule.is_replaced = self._is_replaced
            rule.formula = lambda *xs: jax.tree.leaves(
                formula(*jax.tree.unflatten(tree, xs).values())
            )
        return rule, result_types[0][0]


def _static_key(value: Any) -> tuple[type, Any]:
    """Tells apart values that compare equal but trace differently: 1, 1.0 and True; ±0.0."""
    if isinstance(value, tuple):
        return type(value), tuple(map(_static_key, value))
    by_identity = type(value).__hash__ is object.__hash__
    if by_identity and hasattr(value, "__dict__") and not callable(value):
        return type(value), vars(value)  # It can change under one hash, so make the key unhashable.
    return type(value), repr(value) if isinstance(value, float | complex) else value
