"""Tells whether a bad entry was thrown away, and came back only as 0 · NaN."""

import dataclasses
import itertools
from collections.abc import Iterator

from jaxdiff._core.report import Finding
from jaxdiff._explain import sources
from jaxdiff._explain.frames import Entry
from jaxdiff._explain.loops import NAN, ZERO
from jaxdiff._explain.origins import Origins, in_backward
from jaxdiff._explain.trail import bad_source, trail, zero_source

PASSIVE = sources.MOVES | {"convert_element_type"}

# In a derivative, these put zeros where the function dropped entries.
_FILLS = ("select_n", "pad", "scatter", "scatter-add", "dynamic_update_slice", "concatenate")
_PRODUCTS = ("mul", "div", "dot_general")

# A NaN goes on to meet many zeros. The one that made it matter is among the first.
_ZEROS_TRIED = 4

_HINT = (
    "Replace the operand before the operation, as in f(jnp.where(mask, x, 1)), or use "
    "jaxdiff.masked.apply."
)


def discard(path: list[Entry], origins: Origins, *, steep: bool) -> tuple[Entry, Entry] | None:
    """The first product of a trail with a zero that a discard made, and that discard.

    `steep` says that the trail began at a slope. Once that has spread over several entries, a zero
    at one of them proves nothing.
    """
    if steep:
        sizes = [step.atom.aval.size for step in path]
        spread = [i for i in range(len(path) - 1) if sizes[i] > sizes[i + 1] > 0]
        path = path[max(spread, default=-1) + 1 :]
    for product, zero in itertools.islice(_zero_factors(path), _ZEROS_TRIED):
        fill = None
        # Further on, a slope meets the operands of other products, and those are only data.
        weighted = not steep or origins.together(product, path[-1])
        for step in trail(zero, zero_source):
            if step.atom.aval.dtype == bool or (weighted and origins.is_mask(step)):
                return product, product
            if step.eqn is None:
                break
            derived = origins.is_derived(step)
            if step.op in PASSIVE or step.op in _FILLS:
                fill = step if derived and step.op in _FILLS else fill
            elif derived or step.op in _PRODUCTS:
                fill = None
            else:  # The loss computed this zero.
                fill = None
                break
        # The zero must be the fill itself, and not data that passed through the same equation.
        if fill is not None and (step is fill or step.position is None):
            return product, fill
    return None


def as_discarded(found: Finding, where: str) -> Finding:
    """The same fault, at an entry that the program throws away."""
    message = (
        f"{found.message} The entry is discarded{where}, but the backward pass multiplies it by 0, "
        "which gives NaN."
    )
    specific = found.kind not in ("domain_error", "singular_point", "nonfinite_input")
    hint = f"{_HINT} {found.hint}" if specific else _HINT
    kind = found.kind if found.kind == "custom_rule" else "discarded_branch"
    return dataclasses.replace(found, kind=kind, message=message, hint=hint)


def _zero_factors(path: list[Entry], *, nested: bool = False) -> Iterator[tuple[Entry, Entry]]:
    for step in reversed(path):
        if step.eqn is None or step.op not in _PRODUCTS or step.grade != NAN:
            continue
        if (bad := bad_source(step)) is not None:
            other = sources.other_factor(step, bad)
        else:  # 0 / 0, where the first may be a cotangent.
            other = sources.operands(step)[0] if step.op == "div" and in_backward(step) else None
        if other is not None and other.grade == ZERO:
            yield step, other
        elif other is not None and other.grade == NAN and not nested and in_backward(step):
            # The cotangent may have met the same bad operand an equation earlier, as in 0 / 0.
            earlier = itertools.islice(trail(other, bad_source), 3)
            yield from _zero_factors(list(earlier), nested=True)
            nested = True  # Only the first such product can be the discarded one.
