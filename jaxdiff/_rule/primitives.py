"""The two primitives behind `custom_vjp`.

`call_p` is the function. It is opaque to partial evaluation, which is what inlines a
`jax.custom_jvp` in a `scan` and so loses its rule at second order.

`tangent_p` is the function's derivative, linear in the tangents. Reverse mode transposes it, which
runs the backward rule as written. Only forward mode evaluates it, by transposing that rule.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import CONTROLS, Control, Program, Step, is_inexact, replaced
from jaxdiff._core.source import code_of
from jaxdiff._rule.linearity import maps_zero_to_zero
from jaxdiff._rule.traced import Derivative, FlatFunction, TracedRule

call_p = Primitive("jaxdiff_call")
call_p.multiple_results = True
tangent_p = Primitive("jaxdiff_tangent")
tangent_p.multiple_results = True


def call(rule: TracedRule, *args: Any) -> Sequence[jax.Array]:
    # The jaxprs are parameters of their own so that walkers and printers find them.
    return call_p.bind(*args, jaxpr=rule.primal, rule=rule)


def _call_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, rule: TracedRule
) -> tuple[list[Any], list[Any]]:
    perturbed = tuple(
        not isinstance(t, ad.Zero) and is_inexact(jax.typeof(x))
        for x, t in zip(primals, tangents, strict=True)
    )
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    if not any(perturbed):
        return list(call(rule, *primals)), zeros
    derivative = rule.derivative(perturbed, primals)
    values = jaxpr_as_fun(derivative.forward)(*primals)
    outs, residuals = values[: len(zeros)], values[len(zeros) :]
    moved = tangent_p.bind(
        *residuals,
        *compress(tangents, perturbed),
        backward=derivative.backward,
        derivative=derivative,
    )
    return outs, replaced(zeros, [is_inexact(aval) for aval in jaxpr.out_avals], moved)


def _call_transpose(
    cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, rule: TracedRule
) -> list[Any]:
    """Serves a backward rule that applies a linear op to its cotangent."""
    linear = [ad.is_undefined_primal(x) for x in args]
    fun = rule.formula if rule.formula and rule.is_replaced else jaxpr_as_fun(jaxpr)
    transposed = jax.linear_transpose(
        lambda *values: fun(*replaced(args, linear, values)),
        *[ad.zeros_like_aval(x.aval) for x in compress(args, linear)],
    )
    results = transposed([ad.instantiate_zeros(ct) for ct in cotangents])
    return replaced([None] * len(args), linear, results)


def _vmap_options(axis: Any, dims: Sequence[int | None]) -> dict[str, Any]:
    return {
        "in_axes": tuple(dims),
        "axis_size": axis.size,
        "axis_name": axis.name,
        "spmd_axis_name": axis.spmd_name,
    }


def _is_batched(axis: Any, dims: Sequence[int | None], jaxpr: ClosedJaxpr) -> bool:
    """A collective over the mapped axis needs batching even when no operand has that axis."""
    return any(d is not None for d in dims) or any(
        getattr(effect, "name", None) == axis.name for effect in jaxpr.effects
    )


def _call_batch(
    axis: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: ClosedJaxpr,
    rule: TracedRule,
) -> tuple[Sequence[Any], list[int | None]]:
    if not _is_batched(axis, dims, jaxpr):
        return call(rule, *args), [None] * len(jaxpr.out_avals)
    return call(rule.batched(args, **_vmap_options(axis, dims)), *args), [0] * len(jaxpr.out_avals)


def _push_forward(*operands: Any, backward: ClosedJaxpr, derivative: Derivative) -> list[Any]:
    n = derivative.num_residuals
    residuals, tangents = operands[:n], operands[n:]
    refusal = (
        f"Forward mode (jvp, jacfwd) through `{derivative.name}` is the transpose of its backward "
        "rule, which must therefore be linear in the cotangent, but {}. Use reverse mode (grad, "
        "vjp, jacrev), or make every term a product of the cotangent and the residuals. Wrap an "
        "iterative solver, also one from `jax.scipy.sparse.linalg`, in `lax.custom_linear_solve`."
    )
    if not maps_zero_to_zero(derivative):
        raise TypeError(refusal.format("it has a term that does not vanish with the cotangent"))
    examples = [ad.zeros_like_aval(aval) for aval in backward.in_avals[n:]]
    try:
        transposed = jax.linear_transpose(
            lambda *cotangents: jaxpr_as_fun(backward)(*residuals, *cotangents), *examples
        )
        return list(transposed(list(tangents)))
    except Exception as error:  # Each primitive fails in its own way, many with a bare assertion.
        raise TypeError(refusal.format("JAX cannot transpose it")) from error


def _tangent_transpose(
    cotangents: Sequence[Any], *operands: Any, backward: ClosedJaxpr, derivative: Derivative
) -> list[Any]:
    residuals, tangents = operands[: derivative.num_residuals], operands[derivative.num_residuals :]
    if all(isinstance(ct, ad.Zero) for ct in cotangents):
        return [None] * len(operands)
    results = jaxpr_as_fun(backward)(*residuals, *map(ad.instantiate_zeros, cotangents))
    return [None] * len(residuals) + [
        ct if ad.is_undefined_primal(t) else None for t, ct in zip(tangents, results, strict=True)
    ]


def _tangent_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    perturbed = [not isinstance(t, ad.Zero) for t in tangents]
    return jax.jvp(
        lambda *moving: _push_forward(*replaced(primals, perturbed, moving), **params),
        list(compress(primals, perturbed)),
        list(compress(tangents, perturbed)),
    )


def _tangent_batch(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[Any], list[int | None]]:
    if not _is_batched(axis, dims, params["backward"]):
        outs = tangent_p.bind(*args, **params)
        return outs, [None] * len(outs)
    outs = jax.vmap(lambda *xs: _push_forward(*xs, **params), **_vmap_options(axis, dims))(*args)
    return outs, [0] * len(outs)


def _evaluate(*args: Any, jaxpr: ClosedJaxpr, rule: TracedRule) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*args)


call_p.def_impl(lambda *args, jaxpr, rule: rule.compiled(*args))
call_p.def_effectful_abstract_eval(lambda *_, jaxpr, rule: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(call_p, mlir.lower_fun(_evaluate, multiple_results=True))
call_p.to_lojax = _evaluate  # type: ignore[method-assign]
ad.primitive_jvps[call_p] = _call_jvp
ad.primitive_transposes[call_p] = _call_transpose
batching.fancy_primitive_batchers[call_p] = _call_batch

tangent_p.def_impl(_push_forward)
tangent_p.def_effectful_abstract_eval(
    lambda *_, backward, derivative: (
        backward.in_avals[derivative.num_residuals :],
        backward.effects,
    )
)
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward, multiple_results=True))
tangent_p.to_lojax = _push_forward  # type: ignore[method-assign]
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch


class _Call(Custom):
    def function(self, step: Step) -> tuple[str, str | None, int]:
        rule = step.params["rule"]
        code = code_of(rule.source)
        return rule.name, code and code.co_filename, code.co_firstlineno if code else 0

    def rule_files(self, step: Step) -> list[str | None]:
        return [code and code.co_filename for code in map(code_of, step.params["rule"].passes)]

    def sees_zeros(self, step: Step) -> bool:
        return step.params["rule"].sees_zeros

    def replacement(
        self, step: Step, fun: FlatFunction, with_rule: FlatFunction, args: Sequence[Any]
    ) -> Sequence[Any]:
        return call(step.params["rule"].like(fun, with_rule, args), *args)


class _Tangent(Control):
    def expansion(self, step: Step) -> Program | None:
        avals = (x.aval for x in step.operands)
        try:
            return Program.trace(functools.partial(_push_forward, **step.params), *avals)
        except TypeError:  # The backward rule is not linear, as when it clips the gradient.
            return None


CONTROLS[call_p] = _Call("jaxdiff.custom_vjp", forward=False)
CONTROLS[tangent_p] = _Tangent()
