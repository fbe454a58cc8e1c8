"""Recognises sums and tests that are zero just where a whole vector is."""

from typing import NamedTuple

from jaxdiff._core.compat import P
from jaxdiff._core.ir import made_by
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.forms import COMPARISONS, NARROW, NARROW_SQUARE, Forms
from jaxdiff._safe.limits.series import named


class Term(NamedTuple):
    """The magnitudes of `base`. If their squares are added up, each has this weight."""

    base: View
    weight: float | None


class VectorTest(NamedTuple):
    """A predicate that says whether some arrays are all zero."""

    bases: tuple[View, ...]
    bound: float  # A square up to this size passes for zero.
    at_zero: bool


def terms_of(forms: Forms, x: View, weight: float | None = 1.0, depth: int = 16) -> list[Term]:
    """The arrays whose magnitudes x adds up, or takes the largest of. Empty if it does neither."""
    x, scale, shift = forms.affine(x)
    step, weight = x[0].step, weight and weight * scale
    if step is None or shift or scale < 0 or not depth or not (xs := axes.operands(*x)):
        return []
    if step.squared is not None or step.primitive is P.abs:
        is_conjugated = any(made_by(z, P.conj) for z in step.operands)
        if step.squared and step.squared.aval.dtype.kind == "c" and not is_conjugated:
            return []
        whole = next((z for z in xs if z[0] is step.squared), xs[0])
        base, scale, shift = forms.affine(whole, spelled_out=False)
        base, scale = (forms.unmoved(whole), 1.0) if shift else (base, scale)
        if made_by(base[0], P.abs) and base[0] not in forms.builder.twins:
            base = forms.unmoved(axes.operands(*base)[0])
        # A sum along an axis on which the base is only repeated counts each entry often.
        is_plain = step.squared and axes.size_of(base) == axes.size_of(whole)
        return [Term(base, weight * scale**2 if weight and is_plain else None)]
    if step.primitive not in (P.add, P.reduce_sum, P.real, P.max, P.reduce_max):
        return []
    weight = None if step.primitive in (P.max, P.reduce_max) else weight
    parts = [terms_of(forms, z, weight, depth - 1) for z in xs if forms.constant(z[0]) != 0]
    is_repeated = any(axes.size_of(forms.unmoved(z)) != axes.size_of(z) for z in xs)
    found = [Term(base, None if is_repeated else w) for part in parts for base, w in part]
    return found if all(parts) else []


def gathered(forms: Forms, bases: list[View]) -> tuple[View, ...]:
    """The bases in a fixed order, or the one array whose components they all are."""
    bases = list(dict.fromkeys(bases))
    steps = [made_by(node, P.slice, P.unstack) for node, _ in bases]
    parents = {
        tuple(axes.operands(*x)) if step else () for step, x in zip(steps, bases, strict=True)
    }
    if (
        len(parents) == 1
        and (parent := parents.pop())
        and not any(map(axes.lengths, bases))
        and len(bases) == axes.size_of(parent[0])
    ):
        return parent
    return tuple(
        sorted(bases, key=lambda x: (forms.builder.rank(x[0]), x[0].position, named(x[1])))
    )


def is_vector(forms: Forms, bases: tuple[View, ...]) -> bool:
    """Whether these have several real components between them, and some can move."""
    sizes = [axes.size_of(x) * (1 + (x[0].aval.dtype.kind == "c")) for x in bases]
    return sum(sizes) != 1 and any(forms.varies(node) for node, _ in bases)


def vector_test(forms: Forms, x: View, depth: int = 8) -> VectorTest | None:
    x = forms.unmoved(x)
    step, xs = x[0].step, axes.operands(*x)
    if step is None or not xs or not depth:
        return None
    if step.primitive in COMPARISONS:
        return _comparison(forms, x, xs)
    if step.primitive not in (P.not_, P.and_, P.or_, P.reduce_and, P.reduce_or):
        return None
    is_all = step.primitive in (P.and_, P.reduce_and)
    tests = [vector_test(forms, z, depth - 1) for z in xs if forms.constant(z[0]) != is_all]
    if not tests or not all(tests):
        return None
    bases, bounds, values = zip(*filter(None, tests), strict=True)
    is_same = len(set(bases)) == 1 and step.record.axes is not None and axes.is_entrywise(step)
    if len(set(values)) > 1 or not (is_same or values[0] == is_all):
        return None
    every = gathered(forms, [base for own in bases for base in own])
    return VectorTest(every, max(bounds), values[0] != (step.primitive is P.not_))


def _comparison(forms: Forms, x: View, xs: list[View]) -> VectorTest | None:
    assert x[0].step is not None
    primitive, i = x[0].step.primitive, int(forms.constant(xs[0][0]) is not None)
    bound, (z, _, shift) = forms.constant(xs[1 - i][0]), forms.affine(xs[i])
    bound = 0.0 if bound == 0 else bound  # It may be complex.
    if not isinstance(bound, float) or not 0 <= bound <= NARROW or not z[0].is_inexact or shift:
        return None
    is_root = bool(made_by(z[0], P.sqrt))
    terms = terms_of(forms, axes.operands(*z)[0] if is_root else z)
    at_zero, beyond = (COMPARISONS[primitive](*(v, bound)[:: 1 - 2 * i]) for v in (0, 1))
    if at_zero == beyond or not (terms or primitive in (P.eq, P.ne)):
        return None
    is_squared = terms and terms[0].weight and not is_root
    if is_squared and bound > NARROW_SQUARE:
        return None
    bases = gathered(forms, [term.base for term in terms] or [z])
    return VectorTest(bases, bound if is_squared else bound**2, at_zero)
