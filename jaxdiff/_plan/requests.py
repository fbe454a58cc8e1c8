"""Turns the calls of a program into requests, one for each way a function is called."""

import dataclasses
from collections.abc import Hashable, Iterable

from jaxdiff._core import control
from jaxdiff._core.analysis import Recursive, finish
from jaxdiff._core.compat import P
from jaxdiff._core.ir import Step
from jaxdiff._core.source import Location, is_installed, locate
from jaxdiff._plan import naming
from jaxdiff._plan.modes import Flags, Mode
from jaxdiff._plan.result import Request


@dataclasses.dataclass(eq=False, repr=False)
class Draft:
    """A request in the making. Without a `location`, it lies deep in a library."""

    name: str
    mode: Mode
    rule: str
    arguments: str
    location: Location | None
    needs: tuple["Draft", ...]
    defined: Location | None = None
    blocked: bool = False


class Drafts:
    """The drafts of one plan."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Draft] = {}
        self._calls: dict[Hashable, tuple[Location | None, int]] = {}
        self._prints: dict[Hashable, int] = {}

    def of_call(
        self, step: Step, active: Flags, mode: Mode, needs: Iterable[Draft], blocked: bool
    ) -> list[Draft]:
        """What the caller needs for a step, given what the step's code needs."""
        rule, needs = step.control.name if step.control else None, tuple(needs)
        if rule is None:
            return list(needs)
        defined, mark = self._identify(step, active)
        name, is_loop = naming.function_name(step), isinstance(step.control, control.Loop)
        if naming.has_rule(step) and mode is Mode.HESSIAN:
            # A rule that calls its own function asks for nothing new.
            itself = name, defined, Mode.FORWARD
            inner = (n.needs if (n.name, n.defined, n.mode) == itself else [n] for n in needs)
            needs = tuple(dict.fromkeys(draft for drafts in inner for draft in drafts))
        others: list[Draft] = []
        if step.primitive is P.jit and defined is None:
            # `jnp.where` is no request. `jnp.searchsorted` is one, and stands for its own loops.
            own = [draft for draft in needs if draft.location is None]
            others = [draft for draft in needs if draft.location is not None]
            if not own:
                return others
            first = next((draft for draft in own if draft.mode is not Mode.NONE), own[0])
            name, mode, rule = name.lstrip("_"), first.mode, first.rule
            needs = tuple(dict.fromkeys(need for draft in own for need in draft.needs))
            blocked = any(draft.blocked for draft in own)
        location = defined
        if is_loop or defined is None or is_installed(defined.file):
            location = locate(step, None) or defined
        place = location if is_loop else defined
        key = name, mode, rule, place, location is None, mark, needs
        if key not in self._known:
            arguments = naming.signature(step.operands, active)
            self._known[key] = Draft(name, mode, rule, arguments, location, needs, defined)
        self._known[key].blocked |= blocked
        return [*others, self._known[key]]

    def _identify(self, step: Step, active: Flags) -> tuple[Location | None, int]:
        """Reads a shared body once, however often it is called."""
        key = step.primitive, step.body, active, step.params.get("length")
        if key not in self._calls:
            mark = self._prints.setdefault(naming.fingerprint(step, active), len(self._prints))
            self._calls[key] = naming.definition(step), mark
        return self._calls[key]


def in_order(root: Draft) -> tuple[Request, ...]:
    """The requests that `root` leads to, callees first."""
    done: dict[Draft, Request] = {}

    def convert(draft: Draft, fallback: Location | None) -> Recursive[None]:
        location = draft.location
        if location is None or is_installed(location.file):
            location = fallback or location
        for need in draft.needs:
            if need not in done:
                yield convert(need, location)
        done[draft] = Request(
            name=draft.name,
            mode=draft.mode.value,
            rule=draft.rule,
            file=None if location is None else location.file,
            line=None if location is None else location.line,
            needs=tuple(done[need] for need in draft.needs),
            arguments=draft.arguments,
            blocked=draft.blocked,
        )

    finish(convert(root, None))
    return tuple(done.values())
