"""What becomes of a jump or a pole where its series must stop.

It keeps the derivative of its branch. But a later factor that vanishes with it may leave a smooth
product, as a length does with a direction. The derivative of that is NaN where the point moves.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core.compat import P
from jaxdiff._core.ir import Node, Step, is_inexact, on_demand, replaced
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._safe.cuts import reroute
from jaxdiff._safe.limits.axes import View
from jaxdiff._safe.limits.emit import Arrays, placed, spread
from jaxdiff._safe.limits.forms import Forms
from jaxdiff._safe.limits.motion import motion, upstream
from jaxdiff._safe.limits.region import End
from jaxdiff._safe.limits.repair import Repair
from jaxdiff._safe.limits.series import REGULAR
from jaxdiff._safe.remainder import vanishing
from jaxdiff._safe.sequels import is_end
from jaxdiff._safe.values import apply

# A value, and the order of the jump that it holds: 0 for a step, and less for a pole.
Held = tuple[Node, int]


class Jumps:
    """The jumps that have left the regions of one program.

    A probe is an array of zeros like a value, whose derivative is NaN where its jump moves. None is
    computed unless a jump is removed.
    """

    def __init__(self, forms: Forms) -> None:
        self._forms, self._builder = forms, forms.builder
        self._causes: dict[Node, set[Node]] = {}  # The values that vanish at its jumps.
        self._orders: dict[Node, set[int]] = {}
        self._leaving: list[tuple[Repair, End, int]] = []
        self._escapes: dict[Node, Sequence[Step]] = {}  # The series have dealt with other users.
        self._starts: dict[Held, Callable[[], Node]] = {}
        self._terms: dict[Held, list[tuple[Step, Held, Callable[..., Any]]]] = {}
        self._probes: dict[Held, Node] = {}

    def leave(self, repair: Repair, end: End) -> None:
        """Notes an end that has a jump."""
        grade = next(iter(end.verdict.rough), REGULAR)
        if not grade.logs and grade.order <= 0:
            self._leaving.append((repair, end, math.floor(grade.order)))

    def refuse(self) -> None:
        """Follows them all through the program."""
        builder = self._builder
        builder.sort()
        for repair, end, order in self._leaving:
            node, probe = builder.current(end.view[0]), functools.partial(_probe, repair, end.view)
            self._escapes[node] = [*self._escapes.get(node, ()), *(end.users or ())]
            self._start((node, order), repair.point.sources, probe)
        for step in builder.steps:
            self._let_out(step)
            if not (step.record.flat or is_end(step)) and builder.linear.isdisjoint(step.results):
                self._pass(step)
        for node in [node for node, order in self._terms if order > 0]:
            old = builder.current(node)
            users, term = builder.users(old), self.probe((node, 1))
            builder.replace(old, builder.call(lambda y, z: reroute(y, y + z), old, term), users)

    def probe(self, held: Held) -> Node:
        def find(held: Held) -> None:
            terms = [self._starts[held]()] if held in self._starts else []
            for step, x, passed in self._terms.get(held, ()):
                terms.append(self._builder.call(passed, self._probes[x], *step.operands))
            self._probes[held] = self._builder.call(lambda *xs: sum(xs[1:], xs[0]), *terms)

        return on_demand(held, self._probes, lambda y: [x[1] for x in self._terms.get(y, ())], find)

    def _start(self, held: Held, causes: set[Node], probe: Callable[[], Node]) -> None:
        self._starts[held] = probe
        self._orders.setdefault(held[0], set()).add(held[1])
        self._causes.setdefault(held[0], set()).update(causes)

    def _let_out(self, step: Step) -> None:
        def probe(inner: Any, i: int, held: Held) -> Node:
            node = self._builder.pass_out(step, inner, i, [inner.jumps.probe(held)], [0])[0]
            return node if i in inner.exits else self._builder.call(lambda x: x.sum(0), node)

        for inner in (
            () if self._builder.is_spelled_out(step) else self._builder.inner.get(step, ())
        ):
            holders = {inner.current(x): x for x in inner.jumps._orders}
            for i, output in enumerate(inner.outputs[: inner.exits.stop]):
                y = holders.get(output, output)
                for order in inner.jumps._orders.get(y, ()):
                    causes = set(upstream(self._forms, step.operands))
                    start = functools.partial(probe, inner, i, (y, order))
                    self._start((step.results[i], order), causes, start)

    def _pass(self, step: Step) -> None:
        builder = self._builder
        results = [y for y in step.results if builder.varies(y) and y not in builder.virtual]
        for x in filter(self._orders.__contains__, dict.fromkeys(step.operands)):
            for rise, factors in (
                self._ways(step, x) if step in self._escapes.get(x, [step]) else ()
            ):
                flags = [[z in nodes for z in step.operands] for nodes in ([x], factors)]
                for y in results:
                    passed = functools.partial(_passed, step, y.position, *flags)
                    for order in sorted(self._orders[x]):
                        new = min(order + rise, 1)
                        self._terms.setdefault((y, new), []).append((step, (x, order), passed))
                        self._orders.setdefault(y, set()).update([new] * (new < 1))
                    self._causes.setdefault(y, set()).update(self._causes[x])

    def _ways(self, step: Step, x: Node) -> Iterator[tuple[int, list[Node]]]:
        """By how much a step may raise the order of a jump, and the factors that are zero then."""
        yield 0, []
        if step.record.linear is Linear.EACH or step.control:
            others = (z for z in step.operands if z not in self._orders)
            factors = [z for z in others if self._causes[x] & upstream(self._forms, [z]).keys()]
            if factors:
                yield 1 + any(z in self._builder.squares for z in factors), factors


def _probe(repair: Repair, view: View) -> Node:
    def probe(arrays: Arrays, at: Any, kink: Any, y: Any, change: Any, moves: Any) -> list[Any]:
        zeros = placed(vanishing(change, 1, at & moves), repair.names, view[1])
        return [spread(zeros.astype(y.dtype), y)]

    return repair.emit(1, [view[0], *motion(repair)], probe)[0]


def _passed(
    step: Step, i: int, chosen: Sequence[bool], factors: Sequence[bool], probe: Any, *operands: Any
) -> Any:
    """The probe of result `i`. With `factors`, only of the terms in which one of those is zero."""
    xs = [lax.stop_gradient(x) if is_inexact(x) else x for x in operands]
    # JAX's rule for a linear solve fails if nothing but its solver is perturbed.
    is_solve = step.primitive is P.custom_linear_solve
    moving = [c or (is_solve and j in step.layout.carry) for j, c in enumerate(chosen)]
    zeros = [x == 0 for x in compress(xs, factors)]

    def slope(xs: Sequence[Any]) -> Any:
        def fun(*moved: Any) -> Any:
            return apply(step, replaced(xs, moving, moved))[i]

        tangents = [
            probe if c else jnp.zeros_like(x)
            for c, x in compress(zip(chosen, xs, strict=True), moving)
        ]
        return jax.jvp(fun, list(compress(xs, moving)), tangents)[1]

    if not zeros:
        return slope(xs)
    raised = (jnp.where(x == 0, 1, x) for x in compress(xs, factors))
    ones = slope(replaced(xs, factors, raised))
    if step.record.kind is Kind.ENTRYWISE:
        return jnp.where(spread(zeros[0], ones), ones, 0)
    return jnp.where(jnp.array([zero.any() for zero in zeros]).any(), ones - slope(xs), 0)
