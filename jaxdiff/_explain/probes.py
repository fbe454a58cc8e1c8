"""Tests for operations whose result is finite, and may be wrong or have a wrong derivative."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdiff._core.walk import Scope, scopes
from jaxdiff._explain import names
from jaxdiff._explain.facts import Value, described, squares
from jaxdiff._explain.frames import aval
from jaxdiff._rule.traced import is_inexact
from jaxdiff.linalg._ties import tie_tolerance

_INDEXING = (None, "jnp.get", "jnp.take", "jnp.take_along_axis")
_SLICING = {"dynamic_slice", "dynamic_update_slice", "_dynamic_slice_batching_rule"}
_SLICING |= {"_dynamic_update_slice_batching_rule"}
TRUNCATIONS = tuple(
    f"_linalg_{name}"
    for name in ("truncated_eigh", "truncated_svd", "dominant_subspace", "low_rank")
)


class Probe(NamedTuple):
    """Where an operation is suspect, and how to learn whether the loss depends on that."""

    kind: str
    flags: jax.Array
    evidence: tuple[jax.Array, ...]  # Each broadcasts to the flags.
    disturb: Callable[[jax.Array], list[Any]]  # The results, changed at some of the flags.


def probe(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    """The test for an equation, if it has one."""
    name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
    if name in TRUNCATIONS:
        return _split_cluster(eqn, operands, results)
    test = _TESTS.get(name) if eqn.primitive.name != "jit" else None
    if test is None or not all(aval(var).size for var in eqn.outvars):
        return None
    found = test(eqn, scope, operands, results)
    return None if found is None or names.is_own(eqn, scope) else found


def disturbed(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Changes the masked entries, each in its own way, so that no symmetry hides the change."""
    mask = jnp.broadcast_to(mask, x.shape)
    if not is_inexact(x):
        return jnp.where(mask, x ^ jnp.ones_like(x), x)
    uneven = (0.6 + 0.3 * jnp.sin(jnp.arange(x.size, dtype=jnp.float32))).reshape(x.shape)
    return jnp.where(mask, x + ((1 + jnp.abs(x)) * uneven).astype(x.dtype), x)


def _clamped_gather(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    # `mode="clip"` is a decision; but it is also what `vmap` makes of a plain `x[i]`.
    mode, scatter = eqn.params["mode"].name, eqn.primitive.name == "scatter"
    asked = mode == "PROMISE_IN_BOUNDS" and not scatter
    if not (asked or (mode == "CLIP" and _SLICING & names.functions(eqn, scope))):
        return None
    numbers, shape = eqn.params["dimension_numbers"], aval(eqn.invars[0]).shape
    if scatter:
        axes, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        kept = [a for a in range(len(shape)) if a not in (*dropped, *numbers.operand_batching_dims)]
        update = aval(eqn.invars[2]).shape
        sizes = dict(zip(kept, (update[a] for a in numbers.update_window_dims), strict=True))
    else:
        axes, sizes = numbers.start_index_map, dict(enumerate(eqn.params["slice_sizes"]))
    if not axes or not _is_indexing(eqn, scope):
        return None
    limits = [shape[a] - sizes.get(a, 1) for a in axes]
    flags, evidence = _beyond(jnp.asarray(operands[1].array), limits)
    (result,) = results
    if scatter:
        return Probe("clamped_index", flags, evidence, lambda m: [disturbed(result, m.any())])
    batch = [a for a in range(result.ndim) if a not in numbers.offset_dims]

    def disturb(mask: jax.Array) -> list[Any]:
        return [disturbed(result, lax.broadcast_in_dim(mask, result.shape, batch))]

    return Probe("clamped_index", flags, evidence, disturb)


def _clamped_slice(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    shape, update = aval(eqn.invars[0]).shape, eqn.primitive.name == "dynamic_update_slice"
    if not shape or not _is_indexing(eqn, scope):
        return None
    sizes = aval(eqn.invars[1]).shape if update else eqn.params["slice_sizes"]
    starts = [x.array for x in operands[1 + update :]]
    flags, evidence = _beyond(jnp.stack(starts), list(np.subtract(shape, sizes)))
    (result,) = results

    def disturb(mask: jax.Array) -> list[Any]:
        if not update:
            return [disturbed(result, mask)]
        written = disturbed(lax.dynamic_slice(result, starts, sizes), mask)
        return [lax.dynamic_update_slice(result, written, starts)]

    return Probe("clamped_index", flags, evidence, disturb)


def _is_indexing(eqn: core.JaxprEqn, scope: Scope) -> bool:
    """Functions such as `jnp.interp` read past the end on purpose."""
    return (
        isinstance(aval(eqn.outvars[0]).dtype, np.dtype) and names.called(eqn, scope) in _INDEXING
    )


def _beyond(indices: jax.Array, limits: list[int]) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Which index vectors leave their range, and the component that does with its limit."""
    indices = indices.astype(jax.dtypes.canonicalize_dtype(np.int64))
    bounds = jnp.broadcast_to(jnp.asarray(limits, indices.dtype), indices.shape)
    outside = (indices < 0) | (indices > bounds)
    first = jnp.arange(len(limits)) == outside.argmax(-1, keepdims=True)
    return outside.any(-1), tuple(jnp.where(first, x, 0).sum(-1) for x in (indices, bounds))


def _norm_overflow(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    x, (total,) = operands[0], results
    if eqn.primitive.name == "add":
        x = described(eqn, scope, operands, total)
    if eqn.primitive.name != "dot_general":
        root, axes = x.root, eqn.params.get("axes", ())
    else:
        root = x.array if squares(eqn, operands) else None
        axes = eqn.params["dimension_numbers"][0][0]
    if (
        root is None
        or not x.moving
        or not is_inexact(total)
        or not is_inexact(jax.typeof(root))
        or jnp.shape(root) != jnp.shape(x.array)
    ):
        return None
    largest = jnp.max(jnp.abs(root), axes, initial=0)
    if eqn.primitive.name == "dot_general":
        batch = eqn.params["dimension_numbers"][1][0]
        largest = largest.transpose(np.argsort(np.argsort(batch)).tolist())
    flags = jnp.isinf(total) & jnp.isfinite(largest)
    # The nearest finite total changes the loss only if the loss needs more than "very large".
    top = jnp.full_like(total, min(float(jnp.finfo(v.dtype).max) for v in (total, largest)) / 4)
    return Probe("norm_overflow", flags, (largest,), lambda mask: [jnp.where(mask, top, total)])


def _divisor_overflow(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    y, (quotient,) = operands[1], results
    if not y.moving or not jnp.issubdtype(quotient.dtype, jnp.floating):
        return None
    # JAX's own rule is asked, since only some versions square the divisor.
    divisor = jnp.asarray(y.array)
    size = lax.optimization_barrier(jnp.abs(divisor))
    _, slope = jax.jvp(lambda y: size / y, [divisor], [jnp.ones_like(divisor)])
    flags = jnp.isfinite(divisor) & (slope == 0) & (size > 1)
    return Probe(
        "norm_overflow", flags, (divisor,), lambda m: [jnp.where(m, 2 * quotient, quotient)]
    )


def _near_tie(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    svd = eqn.primitive.name == "svd"
    values = results[0 if svd else 1]
    if not operands[0].moving or len(results) == 1 or values.shape[-1] < 2:
        return None
    # Below this relative gap, rounding alone moves the gradient by a percent, or it is 1e8 large.
    tolerance = max(256 * float(jnp.finfo(values.dtype).eps), 1e-8)
    below, above = values[..., :-1], values[..., 1:]
    flags = jnp.abs(above - below) <= tolerance * jnp.max(jnp.abs(values), -1, keepdims=True)

    def disturb(mask: jax.Array) -> list[Any]:
        def columns(vectors: jax.Array) -> jax.Array:
            rest = [(0, 0)] * (mask.ndim - 1)
            extra = vectors.shape[-1] - values.shape[-1]
            both = jnp.pad(mask, [*rest, (0, extra + 1)]) | jnp.pad(mask, [*rest, (1, extra)])
            return disturbed(vectors, both[..., None, :])

        if svd:
            return [values, columns(results[1]), columns(results[2].mT).mT]
        return [columns(results[0]), values]

    return Probe("near_tie", flags, (below, above), disturb)


def _split_cluster(
    eqn: core.JaxprEqn, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    name, a = eqn.params["name"].removeprefix("_linalg_"), jnp.asarray(operands[0].array)
    k = _rank(eqn) if name == "low_rank" else results[0].shape[-1]
    if not operands[0].moving or not 0 < k < min(a.shape[-2:]) or not a.size:
        return None
    a = a.astype(jnp.promote_types(a.dtype, jnp.float32))
    hermitian = name in ("truncated_eigh", "dominant_subspace")
    sizes = jnp.linalg.svd(a, compute_uv=False, hermitian=hermitian)
    kept, dropped = sizes[..., k - 1], sizes[..., k]
    tolerance = tie_tolerance(sizes, max(a.shape[-2:]))
    flags = kept - dropped <= tolerance
    if name == "low_rank":
        flags &= kept > tolerance  # Which null vectors are kept does not change the matrix.

    def disturb(mask: jax.Array) -> list[Any]:
        if name == "low_rank":
            return [disturbed(results[0], mask[..., None, None])]
        last = (mask[..., None] & (jnp.arange(k) == k - 1))[..., None, :]
        if name == "truncated_svd":
            return [disturbed(results[0], last), results[1], disturbed(results[2], last.mT)]
        if name == "dominant_subspace":
            return [disturbed(results[0], last)]
        # Of λ and −λ, the choice changes the value too.
        w = results[0]
        mirrored = jnp.abs(jnp.linalg.eigvalsh(a) + w[..., -1:]) <= tolerance[..., None]
        flipped = last[..., 0, :] & (mirrored.any(-1) & (kept > tolerance))[..., None]
        return [jnp.where(flipped, -w, w), disturbed(results[1], last)]

    return Probe("split_cluster", flags, (kept, dropped, jnp.asarray(k)), disturb)


def _rank(eqn: core.JaxprEqn) -> int:
    """`low_rank`'s static k shows only in the k × k core that its rule returns first."""
    inner = (e for scope in scopes(Scope.of(eqn.params["jaxpr"])) for e in scope.jaxpr.eqns)
    cores = (aval(e.outvars[0]).shape[-1] for e in inner if e.primitive.name == "jaxdiff_call")
    return next(cores, 0)


def _point_patch(
    eqn: core.JaxprEqn, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Probe | None:
    condition, (result,) = operands[0], results
    if condition.point is None or len(operands) != 3 or not is_inexact(result):
        return None
    if not operands[2 - condition.point].moving:
        return None
    if names.called(eqn, scope) not in (None, "jnp.where", "jnp.select", "jnp.piecewise"):
        return None
    return patch(condition, [result], [operands[1 + condition.point].array], result.shape)


def patch(condition: Value, results: list[Any], patches: list[Any], shape: Any) -> Probe:
    """Flags where the branch of the single point is taken. Nearby, the evidence is its error."""
    flags = jnp.broadcast_to(jnp.asarray(condition.array).astype(bool) == condition.point, shape)
    pairs = [(x, y) for x, y in zip(results, patches, strict=True) if is_inexact(x)]
    error = sum(x - y if x.shape == shape else (x - y).sum() for x, y in pairs)
    size = sum(jnp.abs(x) if x.shape == shape else jnp.abs(x).sum() for x, _ in pairs)

    def disturb(mask: jax.Array) -> list[Any]:
        return [disturbed(x, mask) if is_inexact(x) else x for x in results]

    return Probe("point_patch", flags, (jnp.asarray(error), jnp.asarray(size)), disturb)


_TESTS: dict[str, Callable[..., Probe | None]] = {
    "gather": _clamped_gather,
    "scatter": _clamped_gather,
    "dynamic_slice": _clamped_slice,
    "dynamic_update_slice": _clamped_slice,
    "add": _norm_overflow,
    "div": _divisor_overflow,
    "reduce_sum": _norm_overflow,
    "dot_general": _norm_overflow,
    "eigh": _near_tie,
    "svd": _near_tie,
    "select_n": _point_patch,
}
