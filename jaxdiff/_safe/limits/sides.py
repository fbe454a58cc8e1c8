"""Kinks of one value that no series joins, such as one within a loop and one after it.

They may cancel, and JAX's own slopes then add up to a wrong number. Those of one side do not.
Only the outermost program can tell which side of each pivot is the same side of that value.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from jaxdiff._core.ir import Control, Node, Step
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.forms import Forms
from jaxdiff._safe.squares import rearranges

Place = tuple[Node, float]  # A value, and where it has the kink.


class Kink(NamedTuple):
    """A kink that still has JAX's slope.

    Attributes:
        follow: Gives it the derivatives of one side of its pivot.
        owner: The same for the kinks of one step's programs, which those have compared.
        is_shared: Whether another may cancel it.
        places: The values from which its pivot is moved or scaled, the nearest first.
        sign: The sign of the pivot's slope in the last of those.
    """

    follow: Callable[[int], None]
    owner: Hashable
    is_shared: bool
    places: tuple[Place, ...] = ()
    sign: int = 1

    def at(self, forms: Forms, node: Node, target: float) -> "Kink":
        """The same, with the places that lead to this one."""
        places, sign = places_of(forms, node, target)
        return self._replace(places=places, sign=self.sign * sign)


def places_of(forms: Forms, node: Node, target: float) -> tuple[tuple[Place, ...], int]:
    """The places from which one is moved or scaled, and the sign of its slope in the last."""
    places, sign = [], 1
    while True:
        (node, _), scale, shift = forms.affine(axes.whole(node))
        target, sign = (target - shift) / scale + 0.0, sign if scale > 0 else -sign
        places.append((node, target))
        if not (node.step and rearranges(node.step)):
            return tuple(places), sign
        node = node.step.operands[0]


def inner_kinks(forms: Forms) -> Iterator[Kink]:
    """Those of loops, branches and the like. One that is no operand's has no places out here."""
    for step, inners in forms.builder.inner.items():
        is_followed = forms.builder.is_spelled_out(step)
        for inner, body in zip(inners, (*step.layout.bodies, *step.layout.helpers), strict=True):
            operands = dict(zip(inner.inputs, body.select(step.operands), strict=False))
            for follow, _, is_shared, places, sign in inner.kinks:
                kink = Kink(functools.partial(_inside, step, follow), step, is_shared, (), sign)
                if places and places[-1][0] in operands and not is_followed:
                    yield kink.at(forms, operands[places[-1][0]], places[-1][1])
                elif is_shared:
                    yield kink


def _inside(step: Step, follow: Callable[[int], None], side: int) -> None:
    with step.adapter(Control).inside(step):
        follow(side)


def compared(kinks: list[Kink]) -> list[Kink]:
    """Marks each two of which one has its pivot from the other's."""
    starting, shared = defaultdict(list), set()
    for i, kink in enumerate(kinks):
        starting[kink.places[:1]].append(i)
    for i, kink in enumerate(kinks):
        for j in (j for place in kink.places for j in starting[(place,)]):
            shared |= {i, j} if kinks[j].owner != kink.owner else set()
    return [x._replace(is_shared=True) if i in shared else x for i, x in enumerate(kinks)]
