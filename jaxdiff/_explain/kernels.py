"""Runs one step on small arrays with NumPy, wherever that gives the very result that XLA would.

XLA takes as long to compile one operation as NumPy takes to run ten thousand. Whatever rounds in a
way of its own, such as a sum or an exponential, is left to XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, bind, made_by
from jaxdiff._core.primitives import Kind
from jaxdiff._explain import names
from jaxdiff._safe import values

Kernel = Callable[..., Sequence[Any]]

_SMALL = 2**16


def is_small(step: Step) -> bool:
    """Whether a step takes and returns only arrays that may as well lie on the host."""
    if "is small" not in step.memo:
        step.memo["is small"] = all(map(_is_small, (*step.operands, *step.results)))
    return step.memo["is small"]


def _is_small(node: Node) -> bool:
    return is_plain(node) and node.aval.size <= _SMALL


def is_plain(node: Node) -> bool:
    """Whether it is an array that knows of no mesh."""
    return node.is_array and node.aval.sharding.mesh.empty


def has_numpy_type(node: Node) -> bool:
    return isinstance(getattr(node.aval, "dtype", None), np.dtype)


def on_host(node: Node, value: Any) -> Any:
    """The value of a node, as a NumPy array if it is small."""
    return np.asarray(value, node.aval.dtype) if _is_small(node) and has_numpy_type(node) else value


def apply(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """Does what `bind` does."""
    if (run := kernel(step)) is None:
        return by_xla(step, *operands)
    return run(*map(on_host, step.operands, operands))


def by_xla(step: Step, *operands: Any) -> list[Any]:
    if _is_masking(step):
        return list(map(on_host, step.results, values.apply(step, jax.device_put(operands))))
    if "alone" not in step.memo:
        is_simple = is_small(step) and step.record.kind is not Kind.OPAQUE and not step.control
        step.memo["alone"] = compat.compiled_alone(step.eqn) if is_simple else None
        if step.primitive is P.random_gamma:  # JAX would compile its loop anew on every call.
            step.memo["alone"] = jax.jit(lambda *xs: bind(step, xs)[0])
    if (run := step.memo["alone"]) is not None:
        results = run(*operands) if step.primitive.multiple_results else [run(*operands)]
    else:
        # The code of another package's primitive may take only JAX's arrays.
        results = bind(
            step, jax.device_put(operands) if compat.is_foreign(step.primitive) else operands
        )
    return list(map(on_host, step.results, results))


def _is_masking(step: Step) -> bool:
    """Whether XLA makes a select of a product with a boolean, even in an eager call."""
    if "is masking" not in step.memo:
        casts = (
            made_by(x, P.convert_element_type) for x in step.operands if step.primitive is P.mul
        )
        step.memo["is masking"] = not compat.is_backward(step.source_info) and any(
            cast.operands[0].aval.dtype == bool
            and (
                names.call_site(cast, None) == names.call_site(step, None)
                or names.is_under_safe(step)
            )
            for cast in filter(None, casts)
        )
    return step.memo["is masking"]


def kernel(step: Step) -> Kernel | None:
    """A function from a step's operands, which must be on the host, to its results."""
    if "kernel" not in step.memo:
        fits = is_small(step) and all(map(has_numpy_type, (*step.operands, *step.results)))
        fits = fits and not _is_masking(step)
        step.memo["kernel"] = (_moving(step) or _computing(step)) if fits else None
    return step.memo["kernel"]


def is_copy(step: Step) -> bool:
    if step.primitive is P.convert_element_type:
        return step.operands[0].aval.dtype == step.results[0].aval.dtype and is_small(step)
    return step.primitive in _COPIES and is_small(step)


def _moving(step: Step) -> Kernel | None:
    """These work on entries of any type."""
    if is_copy(step):
        return lambda *xs: xs
    if step.primitive not in _MOVES:
        return None
    if step.primitive is P.pad and min(map(min, step.params["padding_config"]), default=0) < 0:
        return None
    move = functools.partial(_MOVES[step.primitive], step.params)
    return move if step.primitive.multiple_results else lambda *xs: (move(*xs),)


def _computing(step: Step) -> Kernel | None:
    primitive, params = step.primitive, step.params
    types = [x.aval.dtype for x in (*step.operands, *step.results)]
    if not all(t.kind in "biu" or t in (np.float32, np.float64) for t in types):
        return None
    reads_floats, result = any(t.kind == "f" for t in types[:-1]), types[-1] if types else None
    fun: Callable[..., Any]
    if primitive is P.convert_element_type and not (reads_floats and types[1].kind in "iu"):
        fun = functools.partial(np.asarray, dtype=result)
    elif primitive is P.integer_pow and params["y"] == 2:
        fun = np.square
    elif primitive in _REDUCTIONS and step.operands[0].aval.size:
        if primitive is P.reduce_sum and reads_floats:
            return None
        fun = functools.partial(_REDUCTIONS[primitive].reduce, axis=params["axes"], dtype=result)
    elif primitive in _TESTS:
        test = _TESTS[primitive]
        tiny = np.finfo(types[0]).tiny if reads_floats else 0

        def compare(*xs: Any) -> Sequence[Any]:
            is_subnormal = tiny and any(np.count_nonzero(x[abs(x) < tiny]) for x in xs)
            return by_xla(step, *xs) if is_subnormal else (test(*xs),)

        return compare
    elif primitive in _ARITHMETIC and len(set(types)) == 1 and types[0].kind != "b":
        # XLA may multiply by the reciprocal of a divisor that it broadcasts.
        is_spread = step.operands[-1].shape != step.results[0].shape
        if primitive is P.div and (is_spread or not reads_floats):
            return None
        fun = _ARITHMETIC[primitive]
    else:
        return None

    def run(*operands: Any) -> Sequence[Any]:
        try:
            with np.errstate(all="ignore", under="raise"):
                return (fun(*operands),)
        except FloatingPointError:  # A device may flush a subnormal result to zero.
            return by_xla(step, *operands)

    return run


def _broadcast(params: Any, x: Any) -> Any:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    result = np.empty(params["shape"], x.dtype)
    result[...] = x.reshape([sizes.get(d, 1) for d in range(result.ndim)])
    return result


def _select(_: Any, which: Any, *cases: Any) -> Any:
    if not which.shape:
        return cases[min(max(int(which), 0), len(cases) - 1)]
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = np.where(which >= i, case, result)
    return result


def _slice(params: Any, x: Any) -> Any:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    clamped = (min(max(int(i), 0), n - k) for i, n, k in zip(starts, x.shape, sizes, strict=True))
    return tuple(slice(i, i + k) for i, k in zip(clamped, sizes, strict=True))


def _update(_: Any, x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_window(x, starts, update.shape)] = update
    return result


def _pad(params: Any, x: Any, fill: Any) -> Any:
    axes = list(zip(x.shape, params["padding_config"], strict=True))
    shape = [low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in axes]
    result = np.full(shape, fill, x.dtype)
    result[tuple(slice(low, low + n * (gap + 1), gap + 1) for n, (low, _, gap) in axes)] = x
    return result


def _reshape(params: Any, x: Any) -> Any:
    return np.transpose(x, params["dimensions"] or range(x.ndim)).reshape(params["new_sizes"])


_COPIES = (P.copy, P.name, P.optimization_barrier, P.stop_gradient)
_MOVES: dict[Any, Callable[..., Any]] = {
    P.broadcast_in_dim: _broadcast,
    P.concatenate: lambda p, *xs: np.concatenate(xs, p["dimension"]),
    P.dynamic_slice: lambda p, x, *starts: x[_window(x, starts, p["slice_sizes"])],
    P.dynamic_update_slice: _update,
    P.pad: _pad,
    P.reshape: _reshape,
    P.rev: lambda p, x: np.flip(x, p["dimensions"]),
    P.select_n: _select,
    P.slice: _slice,
    P.split: lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    P.squeeze: lambda p, x: np.squeeze(x, p["dimensions"]),
    P.stack: lambda p, *xs: np.stack(xs, p["axis"]),
    P.transpose: lambda p, x: np.transpose(x, p["permutation"]),
    P.unstack: lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}
_TESTS: dict[Any, np.ufunc] = {
    **{P.eq: np.equal, P.lt: np.less, P.le: np.less_equal, P.is_finite: np.isfinite},
    **{P.ne: np.not_equal, P.gt: np.greater, P.ge: np.greater_equal, P.not_: np.invert},
    **{P.and_: np.bitwise_and, P.or_: np.bitwise_or, P.xor: np.bitwise_xor},
}
_ARITHMETIC: dict[Any, np.ufunc] = {
    **{P.add: np.add, P.add_any: np.add, P.sub: np.subtract, P.neg: np.negative, P.abs: np.abs},
    **{P.mul: np.multiply, P.div: np.divide, P.square: np.square, P.sqrt: np.sqrt},
    **{P.max: np.maximum, P.min: np.minimum, P.floor: np.floor, P.ceil: np.ceil},
    P.nextafter: np.nextafter,
}
_REDUCTIONS: dict[Any, np.ufunc] = {
    **{P.reduce_and: np.bitwise_and, P.reduce_or: np.bitwise_or, P.reduce_sum: np.add},
    **{P.reduce_max: np.maximum, P.reduce_min: np.minimum},
}
