"""Tests for operations whose result is finite, and may be wrong or have no derivative."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Scope, Step, all_steps, is_inexact
from jaxdiff._explain import names
from jaxdiff._explain.facts import Value, described, squares
from jaxdiff._rule.refusal import guard_p
from jaxdiff.linalg._ties import tie_tolerance

_INDEXING = (None, "jnp.get", "jnp.take", "jnp.take_along_axis")
TRUNCATIONS = tuple(
    f"_linalg_{name}"
    for name in ("truncated_eigh", "truncated_svd", "dominant_subspace", "low_rank")
)


class Check(NamedTuple):
    """Where an operation is suspect, and how to learn whether the loss depends on that."""

    kind: str
    flags: jax.Array
    evidence: tuple[jax.Array, ...]  # Each broadcasts to the flags.
    disturb: Callable[[jax.Array], list[Any]]  # The results, changed at some of the flags.


def check(step: Step, scope: Scope, operands: Sequence[Value], results: list[Any]) -> Check | None:
    """The test for a step, if it has one."""
    if step.primitive is P.jit and step.params["name"] in TRUNCATIONS:
        return _split_cluster(step, operands, results)
    test = _TESTS.get(step.primitive)
    if test is None or not all(var.aval.size for var in step.results):
        return None
    found = test(step, scope, operands, results)
    return None if found is None or names.is_own(step, scope) else found


def disturbed(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Changes the masked entries, each in its own way, so that no symmetry hides the change."""
    mask = jnp.broadcast_to(mask, x.shape)
    if not is_inexact(x):
        return jnp.where(mask, x ^ jnp.ones_like(x), x)
    uneven = (0.6 + 0.3 * jnp.sin(jnp.arange(x.size, dtype=jnp.float32))).reshape(x.shape)
    return jnp.where(mask, x + ((1 + jnp.abs(x)) * uneven).astype(x.dtype), x)


def _clamped_gather(
    step: Step, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Check | None:
    # `mode="clip"` is a decision; but it is also what `vmap` makes of a plain `x[i]`.
    mode, scatter = step.params["mode"], step.primitive is P.scatter
    asked = mode is lax.GatherScatterMode.PROMISE_IN_BOUNDS and not scatter
    if not (
        asked
        or (mode is lax.GatherScatterMode.CLIP and compat.SLICING & names.functions(step, scope))
    ):
        return None
    numbers, shape = step.params["dimension_numbers"], step.operands[0].aval.shape
    if scatter:
        axes, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        kept = [a for a in range(len(shape)) if a not in (*dropped, *numbers.operand_batching_dims)]
        update = step.operands[2].aval.shape
        sizes = dict(zip(kept, (update[a] for a in numbers.update_window_dims), strict=True))
    else:
        axes, sizes = numbers.start_index_map, dict(enumerate(step.params["slice_sizes"]))
    if not axes or not _is_indexing(step, scope):
        return None
    limits = [shape[a] - sizes.get(a, 1) for a in axes]
    flags, evidence = _beyond(jnp.asarray(operands[1].array), limits)
    (result,) = results
    if scatter:
        return Check("clamped_index", flags, evidence, lambda m: [disturbed(result, m.any())])
    batch = [a for a in range(result.ndim) if a not in numbers.offset_dims]

    def disturb(mask: jax.Array) -> list[Any]:
        return [disturbed(result, lax.broadcast_in_dim(mask, result.shape, batch))]

    return Check("clamped_index", flags, evidence, disturb)


def _clamped_slice(
    step: Step, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Check | None:
    shape, update = step.operands[0].aval.shape, step.primitive is P.dynamic_update_slice
    if not shape or not _is_indexing(step, scope):
        return None
    sizes = step.operands[1].aval.shape if update else step.params["slice_sizes"]
    starts = [x.array for x in operands[1 + update :]]
    flags, evidence = _beyond(jnp.stack(starts), list(np.subtract(shape, sizes)))
    (result,) = results

    def disturb(mask: jax.Array) -> list[Any]:
        if not update:
            return [disturbed(result, mask)]
        written = disturbed(lax.dynamic_slice(result, starts, sizes), mask)
        return [lax.dynamic_update_slice(result, written, starts)]

    return Check("clamped_index", flags, evidence, disturb)


def _is_indexing(step: Step, scope: Scope) -> bool:
    """Functions such as `jnp.interp` read past the end on purpose."""
    return (
        isinstance(step.results[0].aval.dtype, np.dtype) and names.called(step, scope) in _INDEXING
    )


def _beyond(indices: jax.Array, limits: list[int]) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Which index vectors leave their range, and the component that does with its limit."""
    indices = indices.astype(jax.dtypes.canonicalize_dtype(np.int64))
    bounds = jnp.broadcast_to(jnp.asarray(limits, indices.dtype), indices.shape)
    outside = (indices < 0) | (indices > bounds)
    first = jnp.arange(len(limits)) == outside.argmax(-1, keepdims=True)
    return outside.any(-1), tuple(jnp.where(first, x, 0).sum(-1) for x in (indices, bounds))


def _norm_overflow(
    step: Step, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Check | None:
    x, (total,) = operands[0], results
    if step.primitive is P.add:
        x = described(step, operands, total)
    if step.primitive is not P.dot_general:
        root, axes = x.root, step.params.get("axes", ())
    else:
        root = x.array if squares(step, operands) else None
        axes = step.params["dimension_numbers"][0][0]
    if (
        root is None
        or not x.moving
        or not is_inexact(total)
        or not is_inexact(jax.typeof(root))
        or jnp.shape(root) != jnp.shape(x.array)
    ):
        return None
    largest = jnp.max(jnp.abs(root), axes, initial=0)
    if step.primitive is P.dot_general:
        batch = step.params["dimension_numbers"][1][0]
        largest = largest.transpose(np.argsort(np.argsort(batch)).tolist())
    flags = jnp.isinf(total) & jnp.isfinite(largest)
    # The nearest finite total changes the loss only if the loss needs more than "very large".
    top = jnp.full_like(total, min(float(jnp.finfo(v.dtype).max) for v in (total, largest)) / 4)
    return Check("norm_overflow", flags, (largest,), lambda mask: [jnp.where(mask, top, total)])


def _near_tie(
    step: Step, scope: Scope, operands: Sequence[Value], results: list[Any]
) -> Check | None:
    svd = step.primitive is P.svd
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

    return Check("near_tie", flags, (below, above), disturb)


def _split_cluster(step: Step, operands: Sequence[Value], results: list[Any]) -> Check | None:
    name, a = step.params["name"].removeprefix("_linalg_"), jnp.asarray(operands[0].array)
    k = _rank(step) if name == "low_rank" else results[0].shape[-1]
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

    return Check("split_cluster", flags, (kept, dropped, jnp.asarray(k)), disturb)


def _rank(step: Step) -> int:
    """`low_rank`'s static k shows only in the k × k core, which follows the matrix in its guard."""
    cores = (s.results[1].shape[-1] for s in all_steps(step.body) if s.primitive is guard_p)
    return next(cores, 0)


_TESTS: dict[Any, Callable[..., Check | None]] = {
    P.gather: _clamped_gather,
    P.scatter: _clamped_gather,
    P.dynamic_slice: _clamped_slice,
    P.dynamic_update_slice: _clamped_slice,
    P.add: _norm_overflow,
    P.reduce_sum: _norm_overflow,
    P.dot_general: _norm_overflow,
    P.eigh: _near_tie,
    P.svd: _near_tie,
}
