"""One record for each primitive: how its entries flow, where it is linear, and where it fails.

Every tool reads this table. A primitive that is not in it is opaque: any entry of its results may
depend on any entry of its operands.
"""

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxdiff._core.compat import P

# A label for each axis of an array, as in `einsum`. An entry of a result depends only on entries
# whose index agrees with its own on the axes that share a label. `None` is shared with nothing.
Labels = Sequence[int | None]
Axes = Callable[[JaxprEqn], tuple[Sequence[Labels], Sequence[Labels]]]


class Kind(enum.Enum):
    """Which entries of the operands an entry of a result is made from."""

    ENTRYWISE = enum.auto()  # The same entry of each.
    IDENTITY = enum.auto()  # It is the same entry of the operand at the result's position.
    BLOCK = enum.auto()  # All that the labels allow.
    SPARSE = enum.auto()  # Some of those, which shapes and indices pick.
    CHOICE = enum.auto()  # Some of those, which the values pick.
    PRODUCT = enum.auto()  # Those of two operands, which are multiplied and summed.
    OPAQUE = enum.auto()


class Linear(enum.Enum):
    """In which of its inexact operands a primitive is linear."""

    NONE = enum.auto()
    ALL = enum.auto()  # In all together, as a sum is.
    EACH = enum.auto()  # In each alone, as a product is.
    FIRST = enum.auto()  # As a quotient is.
    LAST = enum.auto()  # As a solve is.


@dataclass(frozen=True)
class Record:
    """What is known of a primitive.

    Attributes:
        kind: How its entries flow.
        axes: The labels of its operands' axes, and of its results'.
        linear: Where it is linear.
        moves: Whether its results hold entries of its operands, and nothing computed.
        covers: Whether every entry of its operands reaches some result.
        copies: Whether an entry can reach several.
        picks: Whether each entry of the result is that of one operand, as in a maximum.
        flat: Whether its derivative is zero.
        gentle: Whether its slope is finite wherever its value is.
        singular: Whether its slope can be infinite where its value is finite.
        keeps_zero: Whether it maps zero to zero, although it is not linear.
        grows: Whether it can overflow.
        domain: What it needs of its operands, in words.
        on_matrices: Whether it is a decomposition or a solve.
        calls_host: The function that users know it by, if it runs Python on the host.
    """

    kind: Kind
    axes: Axes | None = None
    linear: Linear = Linear.NONE
    moves: bool = False
    covers: bool = False
    copies: bool = False
    picks: bool = False
    flat: bool = False
    gentle: bool = False
    singular: bool = False
    keeps_zero: bool = False
    grows: bool = False
    domain: str | None = None
    on_matrices: bool = False
    calls_host: str | None = None


OPAQUE = Record(Kind.OPAQUE)
RECORDS: dict[Primitive, Record] = {}

# The products that take a `precision`, and the setting that keeps all digits.
WITH_PRECISION = {P.dot_general, P.ragged_dot_general, P.conv_general_dilated}
HIGHEST = lax.Precision.HIGHEST, lax.Precision.HIGHEST


def shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]


def entrywise(eqn: JaxprEqn) -> Any:
    """An operand has the shape of the result, or is a scalar, or has length 1 along some axes."""
    shape = shapes(eqn.outvars)[0]
    operands = [[d if n == shape[d] else None for d, n in enumerate(s)] for s in shapes(eqn.invars)]
    return operands, [range(len(shape))] * len(eqn.outvars)


def _bits(eqn: JaxprEqn) -> Any:
    """The narrower type has a further axis."""
    old, new = shapes([*eqn.invars, *eqn.outvars])
    n = min(len(old), len(new))
    return tuple([[d if d < n else None for d in range(len(shape))]] for shape in (old, new))


def _along(mixed: Callable[[JaxprEqn], Collection[int]]) -> Axes:
    """For arrays of one rank, and scalars, whose other axes agree."""

    def axes(eqn: JaxprEqn) -> Any:
        gone = mixed(eqn)
        operands, results = (
            [[None if d in gone else d for d in range(len(s))] for s in shapes(atoms)]
            for atoms in (eqn.invars, eqn.outvars)
        )
        return operands, results

    return axes


def _axis(eqn: JaxprEqn) -> list[int]:
    names = ("axis", "dimension", "reduction_dimension")
    axis = next((eqn.params[name] for name in names if name in eqn.params), -1)
    return [axis % len(shapes(eqn.invars)[0])]


def _resized(eqn: JaxprEqn) -> list[int]:
    """The axes along which some operand's length is not the result's."""
    shape = shapes(eqn.outvars)[0]
    arrays = [s for s in shapes(eqn.invars) if len(s) == len(shape)]
    return [d for d, n in enumerate(shape) if any(other[d] != n for other in arrays)]


def _padded(eqn: JaxprEqn) -> list[int]:
    return [d for d, amounts in enumerate(eqn.params["padding_config"]) if any(amounts)]


def _windowed(eqn: JaxprEqn) -> list[int]:
    pairs = enumerate(zip(eqn.params["window_dimensions"], eqn.params["padding"], strict=True))
    return [*_resized(eqn), *(d for d, (n, padding) in pairs if n != 1 or any(padding))]


def _dropping(name: str) -> Axes:
    """For a reduction over the axes that a parameter lists. Initial values are scalars."""

    def axes(eqn: JaxprEqn) -> Any:
        kept = [d for d in range(len(shapes(eqn.invars)[0])) if d not in eqn.params[name]]
        return [range(len(s)) for s in shapes(eqn.invars)], [kept] * len(eqn.outvars)

    return axes


def _broadcast(eqn: JaxprEqn) -> Any:
    shape, dims = shapes(eqn.outvars)[0], eqn.params["broadcast_dimensions"]
    own = [d if n == shape[d] else None for d, n in zip(dims, shapes(eqn.invars)[0], strict=True)]
    return [own, *[()] * (len(eqn.invars) - 1)], [range(len(shape))]


def _transposed(eqn: JaxprEqn) -> Any:
    order = list(map(int, eqn.params["permutation"]))
    return [range(len(order))], [order]


def reshaped_runs(eqn: JaxprEqn) -> list[tuple[list[int], list[int]]]:
    """The runs of axes of a `reshape`'s operand and result that hold the same entries."""
    (old, *_), (new,) = shapes(eqn.invars), shapes(eqn.outvars)
    order = eqn.params.get("dimensions") or range(len(old))

    def ends(shape: Sequence[int], order: Sequence[int]) -> dict[int, Any]:
        size, found = 1, {}
        for d in order:
            if shape[d] != 1:
                found[int(d)] = size = size * shape[d]
        return found

    sides = ends(old, order), ends(new, range(len(new)))
    if 0 in old:
        return [(list(sides[0]), list(sides[1]))]
    cuts = set(sides[0].values()) & set(sides[1].values())
    runs: list[list[list[int]]] = [[[]], [[]]]
    for side, own in zip(sides, runs, strict=True):
        for d, size in side.items():
            own[-1].append(d)
            own += [[]] if size in cuts else []
    return list(zip(runs[0][:-1], runs[1][:-1], strict=True))


def _reshaped(eqn: JaxprEqn) -> Any:
    kept = {b[0]: a[0] for a, b in reshaped_runs(eqn) if len(a) == len(b) == 1}
    operands = [range(len(s)) for s in shapes(eqn.invars)]
    return operands, [[kept.get(d) for d in range(len(shapes(eqn.outvars)[0]))]]


def _stacked(eqn: JaxprEqn) -> Any:
    is_stack, axis = eqn.primitive is P.stack, eqn.params["axis"]
    rank = len(shapes(eqn.outvars if is_stack else eqn.invars)[0])
    whole = [[None if d == axis else d for d in range(rank)]]
    parts = [[d for d in range(rank) if d != axis]] * max(len(eqn.invars), len(eqn.outvars))
    return (parts, whole) if is_stack else (whole, parts)


def _indexed(eqn: JaxprEqn) -> Any:
    """A gather reads slices of its operand, and a scatter writes them."""
    numbers, (shape, index_shape, *updates) = eqn.params["dimension_numbers"], shapes(eqn.invars)
    windows, dropped, indexed, batch, index_batch = numbers
    sliced = updates[0] if updates else shapes(eqn.outvars)[0]
    whole = [d for d in range(len(shape)) if d not in (*dropped, *batch)]
    pairs = zip(windows, whole, strict=True)
    own = {i: d for i, d in pairs if sliced[i] == shape[d] and d not in indexed}
    indices: list[Any] = [len(shape) + d for d in range(len(index_shape) - 1)]
    for d, i in zip(batch, index_batch, strict=True):
        indices[i] = d
    rest = iter(indices)
    slices = [own.get(i) if i in windows else next(rest) for i in range(len(sliced))]
    if not updates:
        return [range(len(shape)), [*indices, None]], [slices]
    operand = [d if d in slices else None for d in range(len(shape))]
    return [operand, [*indices, None], slices], [operand]


def _dot(eqn: JaxprEqn) -> Any:
    ragged: Any = eqn.params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    groups = ((), ragged.rhs_group_dimensions if ragged else ())
    rank = len(shapes(eqn.outvars)[0])
    # Groups along a summed axis make a leading axis of the result.
    start = int(bool(ragged) and ragged.lhs_ragged_dimensions[0] in summed[0])
    following = iter(range(start + len(batch[0]), rank))
    operands: list[Labels] = [[None] * len(s) for s in shapes(eqn.invars)]
    for i in (0, 1):
        label: dict[int, int | None] = dict.fromkeys(groups[i])
        label |= {d: start + j for j, d in enumerate(batch[i])}
        label |= {d: rank + j for j, d in enumerate(summed[i])}
        operands[i] = [label[d] if d in label else next(following) for d in range(len(operands[i]))]
    return operands, [range(rank)]


def _convolved(eqn: JaxprEqn) -> Any:
    image, kernel, result = eqn.params["dimension_numbers"]
    is_plain = eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1
    batch = 0 if eqn.params["batch_group_count"] == 1 else None
    summed = 2 if is_plain else None

    def labels(spec: Sequence[int], *first: int | None) -> Labels:
        return [dict(zip(spec, first, strict=False)).get(d) for d in range(len(spec))]

    return [labels(image, batch, summed), labels(kernel, 1, summed)], [labels(result, batch, 1)]


def _batched(rank: Callable[[JaxprEqn], int]) -> Axes:
    """For a batch of blocks, where those of the first operand have this rank."""
    return _along(lambda eqn: range(len(shapes(eqn.invars)[0]) - rank(eqn), 1 << 10))


def _solved(eqn: JaxprEqn) -> Any:
    rank = len(shapes(eqn.invars)[0])
    free = [None, rank] if eqn.params["left_side"] else [rank, None]
    return [[*range(rank - 2), None, None], [*range(rank - 2), *free]], [[*range(rank - 2), *free]]


def _declare(names: str, kind: Kind, axes: Axes | None = None, **facts: Any) -> None:
    RECORDS.update((getattr(P, name), Record(kind, axes, **facts)) for name in names.split())


def _entrywise(names: str, **facts: Any) -> None:
    _declare(names, Kind.ENTRYWISE, entrywise, **facts)


def _moving(names: str, kind: Kind, axes: Axes | None = None, **facts: Any) -> None:
    _declare(names, kind, axes, linear=Linear.ALL, moves=True, **facts)


_entrywise("add add_any sub reduce_precision", linear=Linear.ALL, grows=True)
_entrywise("neg complex real imag conj", linear=Linear.ALL)
_entrywise("convert_element_type", linear=Linear.ALL, moves=True, grows=True)
_entrywise("select_n", linear=Linear.ALL, moves=True, picks=True)
_entrywise("mul", linear=Linear.EACH, grows=True)
_entrywise("div", linear=Linear.FIRST, grows=True)
_entrywise("max min clamp", picks=True, gentle=True, keeps_zero=True)
_entrywise("sign floor ceil round", flat=True)
_entrywise("abs sin tanh", gentle=True, keeps_zero=True)
_entrywise("cos logistic", gentle=True)
_entrywise("exp", gentle=True, grows=True)
_entrywise("square integer_pow expm1 exp2m1 sinh", keeps_zero=True, grows=True)
_entrywise("exp2 cosh one_minus_square fma fmuladd polynomial", grows=True)
_entrywise("sqrt", singular=True, keeps_zero=True, domain="x ≥ 0")
_entrywise("cbrt", singular=True, keeps_zero=True)
_entrywise(
    "pow", singular=True, keeps_zero=True, grows=True, domain="a base ≥ 0 or a whole exponent"
)
_entrywise("rsqrt", domain="x > 0")
_entrywise("log log2", singular=True, domain="x > 0")
_entrywise("log1p log2p1", keeps_zero=True, domain="x > -1")
_entrywise("acos asin acospi asinpi", singular=True, domain="|x| ≤ 1")
_entrywise("acosh", singular=True, domain="x ≥ 1")
_entrywise("atanh erf_inv", domain="|x| < 1")
_entrywise("lgamma digamma", domain="x not 0, -1, -2, …")
_entrywise("atan2 atan2pi", singular=True)
_entrywise(
    """tan atan asinh sinpi cospi tanpi atanpi rem nextafter erf erfc polygamma zeta igamma igammac
    igamma_grad_a random_gamma_grad bessel_i0e bessel_i1e regularized_incomplete_beta
    eq ne lt le gt ge eq_to le_to lt_to is_finite and or xor not
    shift_left shift_right_arithmetic shift_right_logical"""
)

_moving(
    """copy name optimization_barrier device_put stage reshard sharding_constraint layout_constraint
    relayout with_memory_space_constraint xla_metadata_value pvary""",
    Kind.IDENTITY,
)
_moving("stop_gradient", Kind.IDENTITY, flat=True)
_declare("psum_invariant", Kind.IDENTITY, linear=Linear.ALL, grows=True)

_moving("broadcast_in_dim", Kind.BLOCK, _broadcast)
_moving("transpose", Kind.BLOCK, _transposed)
_moving("squeeze", Kind.BLOCK, _dropping("dimensions"))
_moving("reshape", Kind.SPARSE, _reshaped, covers=True)
_moving("stack unstack", Kind.SPARSE, _stacked, covers=True)
_moving("concatenate split", Kind.SPARSE, _along(_axis), covers=True)
_moving("rev", Kind.SPARSE, _along(lambda eqn: eqn.params["dimensions"]), covers=True)
_moving("tile", Kind.SPARSE, _along(_resized), covers=True, copies=True)
_moving("slice dynamic_slice dynamic_update_slice", Kind.SPARSE, _along(_resized))
_moving("pad", Kind.SPARSE, _along(_padded))
_moving("gather", Kind.SPARSE, _indexed, copies=True)
_moving("scatter", Kind.SPARSE, _indexed)

_SUM: dict[str, Any] = {"linear": Linear.ALL, "grows": True}
_declare("reduce_sum", Kind.BLOCK, _dropping("axes"), **_SUM)
_declare("cumsum", Kind.SPARSE, _along(_axis), covers=True, copies=True, **_SUM)
_declare("scatter_add scatter_sub", Kind.SPARSE, _indexed, **_SUM)
_declare("reduce_window_sum", Kind.SPARSE, _along(_windowed), copies=True, **_SUM)
_declare("fft", Kind.BLOCK, _batched(lambda eqn: len(eqn.params["fft_lengths"])), **_SUM)
_declare("reduce_prod", Kind.BLOCK, _dropping("axes"), keeps_zero=True, grows=True)
_declare("reduce_and reduce_or reduce_xor argmax argmin", Kind.BLOCK, _dropping("axes"))
_declare("bitcast_convert_type", Kind.BLOCK, _bits, flat=True)
_declare("reduce", Kind.BLOCK, _dropping("dimensions"))
_declare("reduce_window", Kind.BLOCK, _along(_windowed))
_declare("cumprod cumlogsumexp", Kind.SPARSE, _along(_axis), covers=True, copies=True, grows=True)
_declare("scatter_mul", Kind.SPARSE, _indexed, linear=Linear.FIRST, grows=True)

_declare("reduce_max reduce_min", Kind.CHOICE, _dropping("axes"), keeps_zero=True)
_declare("sort top_k approx_top_k", Kind.CHOICE, _along(_axis), moves=True)
_declare("cummax cummin", Kind.CHOICE, _along(_axis))
_declare("scatter_max scatter_min", Kind.CHOICE, _indexed)
_declare("reduce_window_max reduce_window_min", Kind.CHOICE, _along(_windowed))
_declare(
    "select_and_scatter_add select_and_gather_add",
    Kind.BLOCK,
    _along(_windowed),
    linear=Linear.FIRST,
)

_declare("dot_general ragged_dot_general", Kind.PRODUCT, _dot, linear=Linear.EACH, grows=True)
_declare("conv_general_dilated", Kind.PRODUCT, _convolved, linear=Linear.EACH, grows=True)
_declare("triangular_solve", Kind.PRODUCT, _solved, linear=Linear.LAST, on_matrices=True)

_MATRICES = _batched(lambda eqn: 2)
_declare("eig eigh svd", Kind.BLOCK, _MATRICES, on_matrices=True, singular=True)
_declare(
    "cholesky lu qr geqrf geqp3 householder_product hessenberg schur tridiagonal",
    Kind.BLOCK,
    _MATRICES,
    on_matrices=True,
)
_declare(
    "tridiagonal_solve", Kind.BLOCK, _batched(lambda eqn: 1), linear=Linear.LAST, on_matrices=True
)
_declare("lu_pivots_to_permutation", Kind.BLOCK, _batched(lambda eqn: 1))
_declare("custom_linear_solve", Kind.OPAQUE, linear=Linear.LAST, on_matrices=True)

_declare("pure_callback", Kind.OPAQUE, calls_host="jax.pure_callback")
_declare("io_callback", Kind.OPAQUE, calls_host="io_callback")
_declare("buffer_callback", Kind.OPAQUE, calls_host="buffer_callback")
_declare("debug_callback", Kind.OPAQUE, calls_host="jax.debug.callback")
_declare("debug_print", Kind.OPAQUE, calls_host="jax.debug.print")
PRINTS = (P.debug_callback, P.debug_print)
REF_OPS = (P.new_ref, P.empty_ref, P.get, P.swap, P.addupdate, P.freeze, P.free_ref)

# Left opaque on purpose. Entries on other devices have masks of their own.
_declare(
    """all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all pbroadcast
    pbroadcast_dynamic ppermute preduced psum reduce_scatter unreduced_psum unreduced_reduce_scatter
    reduced_vary_cast vary_unreduced_cast""",
    Kind.OPAQUE,
)
# These work on bits or keys, or return nothing.
_declare(
    """mulhi raw_bits from_edtype to_edtype random_bits random_fold_in
    random_gamma random_poisson random_seed random_split random_unwrap random_wrap
    check dce_sink inspect_sharding tie""",
    Kind.OPAQUE,
)
# These hold state, or code that JAX does not differentiate.
_declare(
    """new_ref empty_ref get swap addupdate freeze free_ref accum_grad_in_ref run_state
    new_box box_get box_set new_log log_extend log_read composite ffi_call""",
    Kind.OPAQUE,
)

# Equinox's, by name. Whether it discards is only settled by a `vmap`, which may be yet to come.
FOREIGN = {
    "select_if_vmap": Record(Kind.ENTRYWISE, entrywise, Linear.ALL),
    "nonbatchable": RECORDS[P.copy],
    "nondifferentiable_backward": RECORDS[P.copy],
}
