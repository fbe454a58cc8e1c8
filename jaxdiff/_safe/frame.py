"""One evaluation of a program, with its dead and its inactive entries cut out of the derivative.

**Liveness** goes backward: which entries of each value reach the output. The cotangent of a dead
entry starts as zero, and a nonlinear step may turn it into NaN. That does no harm while it stays in
dead entries. So a use of a value is cut only where such a cotangent would land on a live entry:
where the mask changes, where entries are shared, and at the inputs.

**Activity** goes forward: which entries depend on the inputs. A clip or a select turns some into
constants. Their tangent is zero, and an infinite slope after them, as in `arccos(clip(x, -1, 1))`,
would make that NaN in forward mode and at second order. In the code of a custom rule, tangents are
values, and their inactive entries are set to zero outright.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxdiff._core.analysis import finish
from jaxdiff._core.compat import P
from jaxdiff._core.flat import Builder
from jaxdiff._core.ir import Body, Node, Program, Step, on_demand
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.cuts import cut, filled, nonzero, perturbed_p
from jaxdiff._safe.facts import Extent, Fact, Facts, runs_once
from jaxdiff._safe.marks import weight_p
from jaxdiff._safe.masks import ALL, NONE, Mask, union
from jaxdiff._safe.values import Later, Values, apply


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a frame hands on to the frames of its steps' programs.

    Attributes:
        builder: What flattens the code of a rule.
        facts: The analysis.
        exact_rules: Whether values computed ahead keep their derivatives. A user's rule may return
            another value than its function, and JAX runs it only where an operand is perturbed.
        within: The functions whose rules are being looked through.
        in_step: Whether all devices of a `shard_map` run this code, so that they can communicate.
    """

    builder: type[Builder]
    facts: Facts
    exact_rules: bool = False
    within: tuple[Any, ...] = ()
    in_step: bool = True


class Flow(NamedTuple):
    """How liveness passes through one step."""

    live: Sequence[Mask]  # For each operand, the entries that reach a live result.
    confines: bool = False  # Whether dead results send their cotangents to dead operands only.
    run: Callable[[Sequence[Any]], list[Any]] | None = None  # If it needs cuts of its own.
    clean: Collection[int] = ()  # The operands whose dead entries `run` gives zero cotangents.


class Rule:
    """How masks pass through a kind of step. Here every entry is live, as in plain JAX."""

    def backward(self, frame: "Frame", step: Step, results: Sequence[Mask]) -> Flow:
        """The flow for the given live entries of the results."""
        return Flow([ALL] * len(step.operands))

    def forward(self, frame: "Frame", step: Step, operands: Sequence[Mask]) -> Sequence[Mask]:
        """The entries of the results that depend on the given entries of the operands."""
        return [ALL] * len(step.results)

    def is_linear(self, step: Step) -> bool:
        """Whether it only adds and moves entries, and so keeps a zero cotangent zero."""
        return False

    def is_steep(self, step: Step) -> bool:
        """Whether it can turn a zero tangent into NaN."""
        return False

    def on_tangents(self, frame: "Frame", step: Step, operands: list[Any]) -> list[Any]:
        """The operands of a step in a custom rule, made fit to meet a tangent's zeros."""
        return operands


# By primitive, by the class of an adapter, or by the kind of a record, in that order.
RULES: dict[Any, Rule] = {}
_OPAQUE = Rule()


def rule_of(step: Step) -> Rule:
    keys = (step.primitive, *type(step.control).__mro__[:-2], step.record.kind)
    return next((RULES[key] for key in keys if key in RULES), _OPAQUE)


class _Use(NamedTuple):
    mask: Mask
    leaks: bool  # Whether the cotangent may be other than zero outside the mask.
    step: Step | None
    position: int


class Sweep:
    """The liveness of some steps.

    Attributes:
        flows: The flow of each step that has a live result.
        cuts: The mask to cut with, for a step and the position of an operand.
    """

    def __init__(
        self, frame: "Frame", steps: Sequence[Step], outputs: Iterable[tuple[Node, Mask]]
    ) -> None:
        self._frame = frame
        self._uses: defaultdict[Node, list[_Use]] = defaultdict(list)
        self.flows: dict[Step, Flow] = {}
        self.cuts: dict[tuple[Step | None, int], Mask] = {}
        for node, mask in outputs:
            self._uses[node].append(_Use(mask, False, None, 0))
        for step in reversed(steps):
            self._visit(step)
        made = {node for step in self.flows for node in step.results}
        self._cut(
            u for node, uses in self._uses.items() if node not in made for u in uses if u.leaks
        )

    def live(self, node: Node) -> Mask:
        fact = self._frame.facts[node]
        masks = [use.mask for use in self._uses.get(node, ())] if fact.flows else []
        if fact.is_nonlinear or fact.is_tangent > node.is_inexact:
            return union(masks)
        return NONE if all(mask == NONE for mask in masks) else ALL

    def _visit(self, step: Step) -> None:
        frame, once = self._frame, bool(step.eqn.effects) and runs_once(step)
        masks = [ALL if once else self.live(node) for node in step.results]
        is_dead = not once and all(mask == NONE for mask in masks)
        if is_dead and not (step.layout.bodies and frame.must_run(step)):
            return
        rule = rule_of(step)
        flow = self.flows[step] = rule.backward(frame, step, masks)

        inherits = False
        for node, mask in zip(step.results, masks, strict=True):
            leaking = [use for use in self._uses.get(node, ()) if use.leaks]
            passed = mask if flow.confines else None
            self._cut(use for use in leaking if use.mask != passed)
            inherits |= any(use.mask == passed for use in leaking)

        leaks = inherits or not rule.is_linear(step)
        for i, (node, mask) in enumerate(zip(step.operands, flow.live, strict=True)):
            if frame.facts[node].varies:
                use = _Use(mask, leaks and not mask.is_constant and i not in flow.clean, step, i)
                if mask == NONE:  # JAX would send it an array of zeros, which can meet an infinity.
                    self._cut([use])
                self._uses[node].append(use)
            elif frame.facts[node].is_tangent:  # A rule computes with a tangent's signs or bits.
                is_known = step.record.kind in (Kind.ENTRYWISE, Kind.BLOCK)
                self._uses[node].append(_Use(mask if is_known else ALL, False, step, i))

    def _cut(self, uses: Iterable[_Use]) -> None:
        self.cuts.update(((use.step, use.position), use.mask) for use in uses)


class Frame:
    """A program at given inputs, and what the rules can ask about it.

    Args:
        program: The program.
        facts: What is known of its inputs.
        inputs: Their values. Without them no value discards an entry, and masks follow axes alone.
        settings: See `Settings`.
        active: Their active entries. By default all are.
    """

    def __init__(
        self,
        program: Program,
        facts: Sequence[Fact],
        inputs: Sequence[Any] | None,
        settings: Settings,
        active: Sequence[Mask] | None = None,
    ) -> None:
        self.program, self.settings, self.has_values = program, settings, inputs is not None
        self.facts = known = settings.facts.of(program, facts)

        def stops(node: Node) -> bool:
            return node.is_inexact and known[node].varies and not known[node].is_tangent

        self._stops = None if settings.exact_rules else stops
        self.values = Values(program, inputs or [None] * len(facts), self._stops)
        self._active = dict(zip(program.inputs, active or (), strict=False))
        self._supports: dict[Node, Mask] = {}
        self._tests: dict[Any, Mask] = {}
        self._cut: dict[tuple[Node, Mask], Any] = {}
        self._unsettled: set[Node] = set()  # Their inactive entries may have NaN tangents.
        for step in program.steps:
            if step.primitive is perturbed_p:  # A repair within this one asks about its inputs.
                self.values.given[step.results[0]] = Later(functools.partial(self._moves, step))

    def seen(self, step: Step) -> list[Fact]:
        """The facts of a step's operands, as its programs see them in any turn."""
        return finish(self.settings.facts.through(step, [self.facts[x] for x in step.operands]))[0]

    def enter(
        self, step: Step, body: Body, inputs: Sequence[Any] | None, active: Any = None
    ) -> "Frame":
        """The frame of one of a step's programs."""
        settings = (
            dataclasses.replace(self.settings, in_step=False) if _parts(step) else self.settings
        )
        return Frame(body.program, body.select(self.seen(step)), inputs, settings, active)

    def later(self, step: Step, body: Body) -> list[Later] | None:
        """The inputs of one of a step's programs, if masks may depend on them."""
        if not self.has_values or runs_once(step):
            return None
        return list(map(self.values.later, body.select(step.operands)))

    def knows(self, *nodes: Node) -> bool:
        """Whether masks may depend on these values. A rule's masks must hold for any tangent."""
        return self.has_values and not any(self.facts[x].is_tangent for x in nodes)

    def must_run(self, step: Step) -> bool:
        """Whether a step belongs to the real evaluation even if no result of it is live."""
        return step.has_effects or any(self.facts[y].is_tangent for y in step.results)

    def live_inputs(self, outputs: Sequence[Mask]) -> list[Mask]:
        """The entries of each input that reach these entries of the outputs."""
        sweep = Sweep(self, self.program.steps, zip(self.program.outputs, outputs, strict=True))
        return list(map(sweep.live, self.program.inputs))

    def active(self, node: Node, like: Fact | None = None) -> Mask:
        """The active entries of a node, as a part of a value with the fact `like`."""
        fact = self.facts[node]
        if like is not None and like.is_tangent and not fact.is_tangent:
            return NONE if fact.is_zero or not node.is_inexact else ALL
        return on_demand(node, self._active, self._sources, self._find_active)

    def support(self, node: Node) -> Mask:
        """Where a mask, a product with one, or a tangent may not be zero. `ALL` for other nodes."""
        if self.facts[node].is_tangent:
            return self.active(node) if node.is_inexact else ALL
        return on_demand(node, self._supports, self._factors, self._find_support)

    def test(self, key: Any, test: Callable[..., Any], *nodes: Node) -> Mask:
        """Where `test` holds of some values. It is the same mask for the same `key`."""
        if (key, *nodes) not in self._tests:
            shape = lax.broadcast_shapes(*(x.shape for x in nodes))
            values = self.values
            self._tests[key, *nodes] = Mask.later(shape, lambda: test(*(values[x] for x in nodes)))
        return self._tests[key, *nodes]

    def cut(self, node: Node, value: Any, mask: Mask) -> Any:
        """The value of a node, with zero derivatives outside `mask`."""
        if mask == ALL or not self.facts[node].varies or not node.is_array:
            return value
        is_stopped = mask == NONE and self._stops is not None and self._stops(node)
        return lax.stop_gradient(value) if is_stopped else cut(value, mask)

    def run(self, outputs: Sequence[Mask]) -> list[Any]:
        """Evaluates the program so that only the entries that reach `outputs` have derivatives."""
        wanted = list(zip(self.program.outputs, outputs, strict=True))
        for steps, needed_later in _stages(self.program):
            made = {node for step in steps for node in step.results}
            roots = [(node, mask) for node, mask in wanted if node in made]
            sweep = Sweep(self, steps, [*roots, *((node, ALL) for node in needed_later)])
            for step in steps:
                if step in sweep.flows or self.must_run(step):
                    self._apply(step, sweep)
        # A loop gives every carry a cotangent, if only of zeros.
        return [self._read(x, m if m == NONE else self._settled(x, ALL)) for x, m in wanted]

    def _apply(self, step: Step, sweep: Sweep) -> None:
        rule, flow = rule_of(step), sweep.flows.get(step)
        masks = [sweep.cuts.get((step, i), ALL) for i in range(len(step.operands))]
        if flow is not None:
            masks = self._around_constants(step, rule, masks)
        operands = list(map(self._read, step.operands, masks))
        facts = [self.facts[y] for y in step.results]
        if any(fact.is_tangent for fact in facts):
            operands = rule.on_tangents(self, step, operands)
        results = flow.run(operands) if flow and flow.run else apply(step, operands)
        for node, fact, value in zip(step.results, facts, results, strict=True):
            if fact.is_tangent and fact.extent is Extent.PARTIAL and rule.is_steep(step):
                value = filled(value, self.active(node), 0)
            # So a select follows the very predicate that its masks came from.
            self.values.give(node, value, overrule=fact.varies or fact.is_tangent)

    def _read(self, node: Node, mask: Mask) -> Any:
        is_real = self.facts[node].varies and node in self.values.given
        value = self.values.given[node] if is_real else self.values[node]
        if mask == ALL:
            return value
        if (node, mask) not in self._cut:
            self._cut[node, mask] = self.cut(node, value, mask)
        return self._cut[node, mask]

    def _moves(self, step: Step) -> Any:
        active = self.active(step.operands[0])
        return np.True_ if active.dims else active.along(()).reshape(())

    def _settled(self, node: Node, mask: Mask) -> Mask:
        return mask & self.active(node) if node in self._unsettled and mask != NONE else mask

    def _around_constants(self, step: Step, rule: Rule, masks: Sequence[Mask]) -> list[Mask]:
        """Narrows the cuts of a step's operands, so that no steep step meets an inactive entry.

        A chain of functions of one value needs only a cut where it starts and one where it ends.
        """
        partial = [y for y in step.results if self._is_partial(y)]
        varying = {x for x in step.operands if self.facts[x].varies}
        is_link = step.record.kind is Kind.ENTRYWISE and not step.record.picks
        if is_link and partial and len(varying) == 1 and varying <= self._unsettled:
            self._unsettled.update(partial)
            return list(masks)
        # A product is steep only if it is not finite itself, and what absorbs that has a cut.
        is_product = step.record.linear is Linear.EACH and varying.isdisjoint(self._unsettled)
        is_steep = partial and rule.is_steep(step) and not is_product
        guarded = set(filter(self._is_partial, varying)) if is_steep else ()
        self._unsettled.update(partial if guarded else ())
        return [
            mask & self.active(node) if node in guarded else self._settled(node, mask)
            for node, mask in zip(step.operands, masks, strict=True)
        ]

    def _is_partial(self, node: Node) -> bool:
        return self.facts[node].extent is Extent.PARTIAL and not self.facts[node].is_tangent

    def _sources(self, node: Node) -> Sequence[Node]:
        is_settled = self.facts[node].extent in (Extent.NONE, Extent.FULL)
        return () if node.step is None or is_settled else node.step.operands

    def _find_active(self, node: Node) -> None:
        step, fact, sources = node.step, self.facts[node], self._sources(node)
        if step is None or not sources:
            self._active[node] = ALL if fact.varies else NONE
        elif fact.extent is Extent.UNIFORM:
            masks = [self._active[x] for x in sources]
            self._active[node] = ALL if any(mask.dims for mask in masks) else union(masks)
        else:
            # In a product only the tangents count, and in a sum every term that is not zero.
            is_product = step.record.linear not in (Linear.ALL, Linear.NONE)
            masks = [
                NONE
                if is_product and fact.is_tangent > self.facts[x].is_tangent
                else self.active(x, fact)
                for x in sources
            ]
            found = rule_of(step).forward(self, step, masks)
            pairs = zip(step.results, found, strict=True)
            self._active.update((y, m) for y, m in pairs if self.facts[y].extent is Extent.PARTIAL)

    def _factors(self, node: Node) -> Sequence[Node]:
        """The operands whose supports give that of `node`."""
        step = node.step
        if step is None or not self.facts[node].is_mask or step.layout.bodies:
            return ()
        is_boolean = node.aval.dtype == bool
        if step.primitive is P.mul or (is_boolean and step.primitive in (P.and_, P.not_)):
            return step.operands
        if step.primitive is P.convert_element_type:
            # A number that becomes a boolean is a new mask.
            return () if is_boolean and step.operands[0].aval.dtype != bool else step.operands
        is_same = step.primitive in (P.div, P.neg, P.copy, P.stop_gradient, P.reshape, weight_p)
        return (
            step.operands[:1]
            if is_same or (step.record.moves and step.record.kind is Kind.BLOCK)
            else ()
        )

    def _find_support(self, node: Node) -> None:
        step, fact = node.step, self.facts[node]
        masks = [self._supports[x] for x in self._factors(node)]
        if not fact.is_mask or not self.has_values or (fact.varies and not masks):
            support = ALL
        elif isinstance(node.constant, np.ndarray | np.generic | bool):
            support = Mask.of(np.asarray(node.constant) != 0)
        elif step is None or not masks:
            support = self.test("nonzero", nonzero, node)
        elif step.primitive is weight_p:
            (x,) = step.operands
            support = masks[0] & (self.test("nonzero", nonzero, x) | self.active(x))
        elif step.primitive is P.not_:
            support = ~masks[0]
        elif step.record.kind in (Kind.BLOCK, Kind.SPARSE):
            (support,) = rule_of(step).forward(self, step, masks)
        else:
            support = masks[0] & masks[-1]
        self._supports[node] = support


def _parts(step: Step) -> bool:
    """Whether devices may take different branches of a step, or different numbers of turns."""
    if step.primitive not in (P.cond, P.while_):
        return False
    tests = step.operands if step.primitive is P.cond else step.layout.helpers[0].program.outputs
    return bool(tests[0].aval.manual_axis_type.varying)


def _stages(program: Program) -> Iterator[tuple[list[Step], list[Node]]]:
    """Splits the steps into stages, each with those of its results that later stages use.

    Masks need values, and a step that may run only once has none until it has run. So it comes in
    a stage of its own, after one of the steps that it depends on and of earlier effects.
    """
    once = set(filter(runs_once, program.steps))
    if not once:
        yield program.steps, []
        return
    stage_of: dict[Step, int] = {}
    stage = last = 2 * len(once)
    first_use: dict[Node, int] = {}
    last_use: dict[Node, int] = {}
    for step in reversed(program.steps):
        stage -= 2 * (step in once)
        uses = [first_use.get(node, last) for node in step.results]
        own = stage + 1 if step in once else min([*uses, stage if step.has_effects else last])
        stage_of[step] = own
        for node in step.operands:
            first_use[node] = min(first_use.get(node, last), own - own % 2)
            last_use[node] = max(last_use.get(node, 0), own)
    stages: list[list[Step]] = [[] for _ in range(last + 1)]
    for step in program.steps:
        stages[stage_of[step]].append(step)
    for i, steps in enumerate(stages):
        yield steps, [x for step in steps for x in step.results if last_use.get(x, 0) > i]
