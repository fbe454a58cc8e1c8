"""Turns the calls of a program into requests, one for each way a function is called."""

import dataclasses
from collections.abc import Hashable, Iterable

from jax.extend import core

from jaxdiff._core.source import Location, is_installed, locate
from jaxdiff._plan import naming
from jaxdiff._plan.bodies import RULES
from jaxdiff._plan.modes import Mask, Mode
from jaxdiff._plan.result import Request
from jaxdiff._plan.steps import Steps, run

_LOOPS = {"scan": "scan", "while": "while_loop"}
_NAMED = {"jit": "jit", "remat2": "checkpoint", **_LOOPS, **RULES}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A request in the making. Without a `location`, it lies deep in a library."""

    name: str
    mode: Mode
    rule: str
    arguments: str
    location: Location | None
    needs: tuple["Node", ...]
    defined: Location | None = None
    blocked: bool = False


class Nodes:
    """The nodes of one plan."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Node] = {}
        self._calls: dict[Hashable, tuple[core.JaxprEqn, Location | None, int]] = {}
        self._prints: dict[Hashable, int] = {}

    def of_call(
        self, eqn: core.JaxprEqn, active: Mask, mode: Mode, needs: Iterable[Node], blocked: bool
    ) -> list[Node]:
        """What the caller needs for an equation, given what the equation's code needs."""
        kind, needs = eqn.primitive.name, tuple(needs)
        if kind not in _NAMED:
            return list(needs)
        defined, mark = self._identify(eqn, active)
        name, rule = naming.function_name(eqn), _NAMED[kind]
        if kind in RULES and mode is Mode.HESSIAN:
            # A rule that calls its own function asks for nothing new.
            itself = name, defined, Mode.FORWARD
            inner = (n.needs if (n.name, n.defined, n.mode) == itself else [n] for n in needs)
            needs = tuple(dict.fromkeys(node for nodes in inner for node in nodes))
        others: list[Node] = []
        if kind == "jit" and defined is None:
            # `jnp.where` is no request. `jnp.searchsorted` is one, and stands for its own loops.
            own = [node for node in needs if node.location is None]
            others = [node for node in needs if node.location is not None]
            if not own:
                return others
            first = next((node for node in own if node.mode is not Mode.NONE), own[0])
            name, mode, rule = name.lstrip("_"), first.mode, first.rule
            needs = tuple(dict.fromkeys(need for node in own for need in node.needs))
            blocked = any(node.blocked for node in own)
        location = defined
        if kind in _LOOPS or defined is None or is_installed(defined.file):
            location = locate(eqn, None) or defined
        place = location if kind in _LOOPS else defined
        key = name, mode, rule, place, location is None, mark, needs
        if key not in self._known:
            arguments = naming.signature(list(eqn.invars), active)
            self._known[key] = Node(name, mode, rule, arguments, location, needs, defined)
        self._known[key].blocked |= blocked
        return [*others, self._known[key]]

    def _identify(self, eqn: core.JaxprEqn, active: Mask) -> tuple[Location | None, int]:
        """Reads a shared body once, however often it is called."""
        key = eqn.primitive, id(naming.body_of(eqn)), active, eqn.params.get("length")
        if key not in self._calls:
            mark = self._prints.setdefault(naming.fingerprint(eqn, active), len(self._prints))
            self._calls[key] = eqn, naming.definition(eqn), mark
        return self._calls[key][1:]


def in_order(root: Node) -> tuple[Request, ...]:
    """The requests that `root` leads to, callees first."""
    done: dict[Node, Request] = {}

    def finish(node: Node, fallback: Location | None) -> Steps[None]:
        location = node.location
        if location is None or is_installed(location.file):
            location = fallback or location
        for need in node.needs:
            if need not in done:
                yield finish(need, location)
        done[node] = Request(
            name=node.name,
            mode=node.mode.value,
            rule=node.rule,
            file=None if location is None else location.file,
            line=None if location is None else location.line,
            needs=tuple(done[need] for need in node.needs),
            arguments=node.arguments,
            blocked=node.blocked,
        )

    run(finish(root, None))
    return tuple(done.values())
