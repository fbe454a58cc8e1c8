"""Finds the switches that may cancel where no series follows: across a loop, a rule or an index.

All of this only says where `audit` is worth its cost. It changes no derivative.
"""

import enum
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdiff._core import control
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Body, Node, Step, all_steps, on_demand
from jaxdiff._rule.refusal import curvature_p
from jaxdiff._safe.facts import is_flat
from jaxdiff._safe.limits import axes
from jaxdiff._safe.limits.forms import NARROW, Forms, is_nan_test, name_of
from jaxdiff._safe.limits.sides import places_of
from jaxdiff._safe.limits.verdict import Verdict
from jaxdiff._safe.squares import rearranges

# The side of its threshold whose derivatives JAX gives each there, or 0 for neither.
_KINKS = {"abs": 1, "relu": -1, "relu6": -1, "max": 0, "min": 0, "clamp": 0}
_SIDES = _KINKS | {"ge": 1, "lt": 1, "gt": -1, "le": -1, "eq": 0, "ne": 0, "sign": 0}
_ANY_OR_ALL = P.reduce_or, P.reduce_and
_MOST_SOURCES = 4
_MOST_SWITCHES = 64  # Of one group, so many are compared in pairs.


class Break(enum.IntEnum):
    """What a switch leaves where its series end."""

    NOTHING = 0
    KINK = 1
    JUMP = 2
    POLE = 3  # Or any other jump in a singular formula.


class Switch(NamedTuple):
    """A step that takes one of several cases, as one program sees it.

    Attributes:
        owner: The step whose program has it, or one that stands for all that a series has joined.
        sources: The values of which its operands are an entrywise function.
        nodes: What `is_tied` takes.
        is_tied: Whether some entry is at its threshold.
        values: What it compares, if that is known: one value with `target`, or two.
        side: The side of the threshold that JAX follows, or 0.
        is_inner: Whether it lies in the program of a step.
        is_carried: Whether it depends on a carry that changes, of which it sees only the start.
    """

    leaves: Break
    owner: Step
    sources: frozenset[Node]
    nodes: Sequence[Node]
    is_tied: Callable[..., Any]
    values: tuple[Node, ...] = ()
    target: float = 0.0
    side: int = 0
    is_inner: bool = False
    is_carried: bool = False


class Suspect(NamedTuple):
    """Switches that may cancel if `least` of them are at their thresholds."""

    switches: Sequence[Switch]
    least: int


class Crossings:
    """The switches of one program, and of those in it."""

    def __init__(self, forms: Forms) -> None:
        self._forms, self._builder = forms, forms.builder
        self._breaks: dict[Step, Break] = {}
        self._sources: dict[Node, frozenset[Node]] = {}
        self._joined: dict[Step, Step] = {}
        self.switches: list[Switch] = []

    def note(self, verdicts: Iterable[Verdict]) -> None:
        """Learns from the last values of a region what its switches leave."""
        for verdict in verdicts:
            if verdict.has_jump:
                leaves = Break.POLE
            elif verdict.is_singular or (verdict.is_exact and verdict.is_smooth):
                leaves = Break.NOTHING
            else:
                leaves = Break.KINK if verdict.is_exact and verdict.gap.lowest else Break.JUMP
            for step in verdict.flips:
                self._breaks[step] = max(leaves, self._breaks.get(step, leaves))
            for first, step in itertools.pairwise(sorted(verdict.flips, key=self._rank)):
                self._joined[self._owner(step)] = self._owner(first)

    def suspects(self, steps: Collection[Step]) -> list[Suspect]:
        """The switches of the same sources that may cancel, and those that a factor alone may.

        `steps` are those that the program had before its repairs.
        """
        builder, found, groups = self._builder, [], defaultdict[frozenset[Node], list[Switch]](list)
        needed = set(builder.outputs[: builder.main])
        for step in reversed(builder.steps):
            if needed.isdisjoint(step.results) or is_flat(step):
                continue
            needed.update(step.operands)
            if step not in steps:
                continue
            lifted = list(self._lifted(step))
            self.switches += [*self._own(step), *lifted]
            lone = [*self._floor(step), *filter(self._may_be_removed, lifted)]
            found += [Suspect(lone, 1)] * bool(lone)
        for x in self.switches:
            groups[x.sources] += [x] * (x.leaves is not Break.POLE)
        for group in groups.values():
            pairs = itertools.combinations(group[:_MOST_SWITCHES], 2)
            found += [Suspect(group, 2)] * any(itertools.starmap(_may_cancel, pairs))
        return found

    def _rank(self, step: Step) -> int:
        return self._builder.rank(step.results[0])

    def _owner(self, step: Step) -> Step:
        while self._joined.get(step, step) is not step:
            step = self._joined[step]
        return step

    def _own(self, step: Step) -> Iterator[Switch]:
        name, operands = name_of(step), step.operands
        x = next(filter(self._builder.varies, operands), None)
        if name not in _SIDES or not x or is_nan_test(step):
            return
        leaves = self._breaks.get(step, Break.KINK if name in _KINKS else Break.JUMP)
        if leaves is Break.NOTHING or step.results[0] in self._builder.internal:
            return
        # As in `(x != 0).any(-1)`, which finds padding. Such a mask is common, and a true jump.
        is_of_rows = any(s.primitive in _ANY_OR_ALL for s in self._builder.users(step.results[0]))
        if is_of_rows and leaves is not Break.POLE:
            return
        sources, side = self._sources_of(operands), _SIDES[name]
        switch = Switch(leaves, self._owner(step), sources, list(operands), _any_equal, side=side)
        bounds = [self._forms.constant(z) for z in operands if z is not x] or [0.0]
        if all(c in (math.inf, -math.inf) for c in bounds):
            return
        if not all(isinstance(c, float) for c in bounds):
            yield switch._replace(values=tuple(map(self._unmoved, operands)))
            return
        switch = switch._replace(nodes=[x], is_tied=functools.partial(_is_at, bounds))
        yield self._at(switch._replace(side=side if operands[0] is x else -side), x, bounds[0])

    def _at(self, switch: Switch, node: Node, target: float) -> Switch:
        (*_, (node, target)), sign = places_of(self._forms, node, target)
        return switch._replace(values=(node,), target=target, side=switch.side * sign)

    def _unmoved(self, node: Node) -> Node:
        return self._forms.unmoved(axes.whole(node))[0]

    def _bodies(self, step: Step) -> Iterator[tuple["Crossings", Body]]:
        is_plain = isinstance(step.control, control.Loop | control.Cond | control.Checkpoint)
        if is_plain and not (step.eqn.effects or self._builder.is_spelled_out(step)):
            inners = (inner.crossings for inner in self._builder.inner.get(step, ()))
            yield from zip(inners, step.layout.bodies, strict=False)

    def _lifted(self, step: Step) -> Iterator[Switch]:
        """The switches in a step's programs that depend on nothing but its operands."""
        carried = step.layout.carry
        for inner, body in self._bodies(step):
            operands = dict(zip(body.program.inputs, body.select(step.operands), strict=True))
            rows = [0 if i in step.layout.rows else None for i in body.positions]
            carry = [x for x, i in zip(operands, body.positions, strict=True) if i in carried]
            changing = {x for x, y in zip(carry, body.program.outputs, strict=False) if x is not y}
            for x in inner.switches:
                if not (sources := self._sources_of(_passed_in(step, body, x.sources))):
                    continue
                nodes = inner._builder.between(list(operands), x.nodes)
                is_tied = functools.partial(_in_any_row, x, nodes, rows)
                y = x._replace(owner=step, sources=sources, nodes=list(operands.values()))
                y = y._replace(is_tied=is_tied, is_inner=True)
                y = y._replace(is_carried=x.is_carried or not changing.isdisjoint(x.sources))
                values = _passed_in(step, body, x.values)
                if len(values) == 1:
                    yield self._at(y, values[0], x.target)
                else:
                    yield y._replace(values=tuple(map(self._unmoved, values)))

    def _floor(self, step: Step) -> Iterator[Switch]:
        """A tiny bound or term for a root that was taken out of sight."""
        if len(step.operands) != 2 or not (step.primitive is P.add or name_of(step) in _SIDES):
            return
        for x, y in itertools.permutations(step.operands):
            bound = self._forms.constant(y)
            if not (isinstance(bound, float) and 0 < bound <= NARROW and self._builder.varies(x)):
                continue
            root = places_of(self._forms, x, 0.0)[0][-1][0]
            if sources := self._sources_of(self._under(root)):
                yield Switch(Break.KINK, step, sources, [x], functools.partial(_is_at, [bound]))

    def _under(self, root: Node) -> Sequence[Node]:
        """The arguments of an op, a user's rule or a loop whose result may be a root."""
        step = root.step
        if step is None or step.primitive is curvature_p:
            return step.operands[1:2] if step else ()
        if isinstance(step.control, Custom) and step.control.may_be_users(step):
            is_root = any(s.primitive in (P.sqrt, P.pow, P.abs) for s in all_steps(step.body))
            return step.operands if is_root else ()
        return step.operands if step.control and root in self._forms.roots else ()

    def _sources_of(self, nodes: Iterable[Node]) -> frozenset[Node]:
        def needs(y: Node) -> list[Node]:
            step = y.step
            if not step or name_of(step) in _SIDES:
                return []
            if step.layout.bodies and not isinstance(step.control, Custom):
                each = [
                    _passed_in(step, body, inner._sources_of([body.program.outputs[y.position]]))
                    for inner, body in self._bodies(step)
                ]
                return [x for xs in each for x in xs if all(each) and self._builder.varies(x)]
            xs = list(filter(self._builder.varies, step.operands))
            if step.primitive in (P.mul, P.div):  # A shared scale does not move a zero.
                return [x for x in xs if self._unmoved(x).shape == y.shape] or xs
            return xs if axes.is_entrywise(step) or rearranges(step) else []

        def find(y: Node) -> None:
            found = frozenset[Node]().union(*map(self._sources.__getitem__, needs(y)))
            self._sources[y] = found if 0 < len(found) <= _MOST_SOURCES else frozenset([y])

        found = (on_demand(x, self._sources, needs, find) for x in nodes if self._builder.varies(x))
        return frozenset[Node]().union(*found)

    def _may_be_removed(self, switch: Switch) -> bool:
        """Whether JAX follows neither side of a jump, whose sources have a way around its step."""
        # `Jumps` follows a pole out of any other step.
        is_lost = switch.leaves is Break.POLE and switch.owner.primitive is P.while_
        if switch.is_carried or not (is_lost or (switch.leaves is Break.JUMP and not switch.side)):
            return False
        pending = list(switch.sources)
        seen = set(pending)
        for x in pending:
            steps = (step for step in self._builder.users(x) if step is not switch.owner)
            new = {y for step in steps for y in step.results if self._builder.varies(y)} - seen
            seen |= new
            pending += new
        return not seen.isdisjoint(self._builder.outputs)


def _passed_in(step: Step, body: Body, nodes: Collection[Node]) -> list[Node]:
    """The operands that some nodes of a step's program take, or none unless all are inputs."""
    operands = dict(zip(body.program.inputs, body.select(step.operands), strict=True))
    return [operands[x] for x in nodes] if operands.keys() >= set(nodes) else []


def _may_cancel(x: Switch, y: Switch) -> bool:
    if x.owner is y.owner:
        return False
    is_same, are_kinks = x.values and x.values == y.values, x.leaves is y.leaves is Break.KINK
    if not (x.is_inner or y.is_inner):
        # Masks and bounds abound within one program, where the series join what cancels.
        is_usual = any(len(z.values) != 1 or z.owner.primitive in (P.eq, P.ne) for z in (x, y))
        if is_usual or not (is_same or are_kinks):
            return False
    if not is_same:
        return True
    are_sided = are_kinks and len(x.values) == 1  # `sides` has made those right.
    return x.target == y.target and not are_sided and not x.side == y.side != 0


def _any_equal(*xs: Any) -> Any:
    return jnp.array([(x == y).any() for x, y in itertools.pairwise(xs)]).any()


def _is_at(bounds: Sequence[float], x: Any) -> Any:
    """A tiny bound stands for zero, and so does all within it."""
    tests = (abs(x) <= abs(c) if abs(c) <= NARROW else x == c for c in bounds)
    return jnp.array([test.any() for test in tests]).any()


def _in_any_row(switch: Switch, values: Callable[..., Any], rows: list[Any], *operands: Any) -> Any:
    """A carry is seen as it enters."""

    def is_tied(*inputs: Any) -> Any:
        return switch.is_tied(*values(*inputs))

    return (jax.vmap(is_tied, tuple(rows)) if 0 in rows else is_tied)(*operands).any()
