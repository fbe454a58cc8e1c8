"""Series through steps that are linear, or linear in each factor, and that mix entries."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step, bind
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.emit import placed
from jaxdiff._safe.limits.series import Argument, Hidden, Series, T, named, product
from jaxdiff._sharding import broadcast_like, vary_alike

_SMALL = 16  # Longer sums are products of matrices, which are too dear to repeat for each order.


def through(
    view: View, parts: Sequence[tuple[View, dict[int, int]]], of: Callable[[View], Series]
) -> Series:
    """The series of a view, from those of the operands of its step."""
    node, step = view[0], view[0].step
    assert step is not None
    is_sum = step.primitive in (P.reduce_sum, P.dot_general)
    is_linear = step.record.linear is Linear.ALL and step.record.kind is not Kind.IDENTITY
    if not node.is_inexact or not (is_sum or is_linear):
        raise Hidden
    if not is_sum:
        return _applied(view, step, [x for x, _ in parts], of)
    factors = []
    sizes: dict[int, int] = {}
    for ((x, own), renames), labels in zip(parts, step.labels[0], strict=True):
        summed_axes = {d: 256 + labels[d] for d in named(own) if d not in renames}  # type: ignore[operator]
        sizes |= {name: x.shape[d] for d, name in summed_axes.items()}
        factors.append(of((x, own)).renamed(renames | summed_axes))
    total = functools.reduce(Series.__mul__, factors)
    length = math.prod(sizes.values())
    is_dear = not isinstance(length, int) or (len(factors) > 1 and length > _SMALL)
    if is_dear and (len(total.terms) > 2 or not isinstance(length, int)):
        raise Hidden
    return summed(total, sizes)


def summed(x: Series, sizes: Mapping[int, int]) -> Series:
    """The sum along the axes with these names and lengths."""
    algebra, total = x.algebra, Series(x.algebra, {}, x.error, x.notes)
    for monomial, c in x.terms.items():
        inside = tuple(item for item in monomial if not sizes.keys().isdisjoint(item[0][1]))
        outside = tuple(item for item in monomial if item not in inside)
        own = Series(algebra, {inside: 1.0}).sizes
        term = Series(
            algebra, {outside: c * math.prod(n for d, n in sizes.items() if d not in own)}
        )
        if inside:
            kept = dict(sorted(item for item in own.items() if item[0] not in sizes))
            axes = [factor[1] for factor, _ in inside]
            arguments = [Argument((((item,), 1.0),), item[0][1]) for item in inside]
            make = functools.partial(_contracted, axes, tuple(kept))
            term *= algebra.made("sum", make, arguments, kept, algebra.order(inside))
        total += term
    return total


def squares(x: Series, view: View) -> Series:
    """The sum of the squared magnitudes of a view that share one value of t."""
    node, names = view
    sizes = {d: n for d, n in zip(names, node.shape, strict=True) if d is not None and d >= 0}
    total = summed(x * (entrywise("conj", x) if node.aval.dtype.kind == "c" else x), sizes)
    # One term is left as the product that a program has before it takes the real part, if ever.
    return entrywise("real", total) if sizes and node.aval.dtype.kind == "c" else total


def _contracted(axes: Sequence[tuple[int, ...]], kept: tuple[int, ...], *factors: Any) -> Any:
    sizes = {
        d: n
        for own, x in zip(axes, factors, strict=True)
        for d, n in zip(own, x.shape, strict=True)
    }
    names = (*kept, *(d for d in sizes if d not in kept))
    if len(factors) > 1 and math.prod(sizes[d] for d in names[len(kept) :]) > _SMALL:
        pairs = ((x, list(map(names.index, own))) for x, own in zip(factors, axes, strict=True))
        return jnp.einsum(
            *(z for pair in pairs for z in pair), range(len(kept)), precision="highest"
        )
    whole = functools.reduce(
        jnp.multiply, (placed(x, own, names) for x, own in zip(factors, axes, strict=True))
    )
    return whole.sum(range(len(kept), len(names)))


def by_grade(xs: Sequence[Series], fun: Callable[[list[Series], float], Series]) -> Series:
    """Applies a linear map to the coefficients of each grade, and tells it their own order."""
    algebra, graded = xs[0].algebra, [x.graded() for x in xs]
    total = algebra.constant(0).like(*xs)
    for grade in sorted({grade for own in graded for grade in own if grade.order < total.error}):
        coefficients = [own.get(grade, algebra.constant(0)) for own in graded]
        first = next(c for x in coefficients for _, c in x.key)
        first = first if 0 < abs(first) < math.inf and isinstance(first, float) else 1.0
        order = round(grade.order - grade.power * algebra.unit)
        scaled = [Series(algebra, {m: c / first for m, c in x.terms.items()}) for x in coefficients]
        total += (fun(scaled, order) * first).at(grade)
    return total


def entrywise(name: str, x: Series) -> Series:
    """The real part, the imaginary part or the conjugate."""
    algebra = x.algebra

    def part(xs: list[Series], order: float) -> Series:
        (x,) = xs
        if all(z.aval.dtype.kind != "c" for m in x.terms for z in algebra.leaves(m)) and not any(
            algebra.atoms[f[0]].make for m in x.terms for f, _ in m
        ):
            take = {
                "real": lambda c: c.real,
                "imag": lambda c: c.imag,
                "conj": lambda c: c.conjugate(),
            }[name]
            return Series(algebra, {m: take(c) for m, c in x.terms.items() if take(c)})
        return algebra.entrywise(name, getattr(jnp, name), x, order=order)

    return by_grade([x], part)


def replaced(x: Series, squares: Series) -> Series:
    """Writes t for each multiple of `squares` among the terms."""
    (first, unit), *others = squares.key
    for monomial, c in x.key:
        powers = dict(monomial)
        if all(powers.get(factor, 0) >= power for factor, power in first):
            rest = product(monomial, tuple((factor, -power) for factor, power in first))
            if all(
                math.isclose(
                    abs(x.terms.get(product(rest, m), 0) - c * k / unit), 0, abs_tol=1e-6 * abs(c)
                )
                for m, k in others
            ):
                multiple = Series(x.algebra, {rest: c / unit})
                return replaced(x - multiple * squares + multiple * x.algebra.factor(T), squares)
    return x


def _applied(view: View, step: Step, operands: list[View], of: Callable[[View], Series]) -> Series:
    node, names = view
    moved = [x for x in operands if x[0].is_inexact]
    xs = list(map(of, moved))
    algebra = xs[0].algebra
    if np.nan_to_num(step.params.get("fill_value") or 0):
        raise Hidden
    own = {name: n for name, n in zip(names, node.shape, strict=True) if name is not None}
    key = step.primitive, str(step.params), node.position

    def mapped(cs: list[Series], order: float) -> Series:
        # A coefficient may vary along axes that the array of the program does not have.
        extra = {d: n for c in cs for d, n in sorted(c.sizes.items()) if d < 0 and d not in own}
        given, arguments = iter(cs), []
        for x, x_names in operands:
            c = next(given) if x.is_inexact else algebra.leaf(x, x_names)
            aval = jax.ShapeDtypeStruct((*extra.values(), *x.shape), x.aval.dtype)
            arguments.append(Argument(c.key, (*extra, *x_names), aval))

        def make(*arrays: Any) -> Any:
            pairs = zip(arrays, step.operands, strict=True)
            split = (broadcast_like(x, z.aval, range(x.ndim)) for x, z in pairs)
            return bind(step, vary_alike(*split))[node.position]

        for _ in extra:
            make = jax.vmap(make)
        return algebra.made(key, make, arguments, extra | own, order)

    return by_grade(xs, mapped)
