"""Turns the trail of one bad entry into a finding about an operation that the user wrote."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Step
from jaxdiff._core.report import Finding
from jaxdiff._core.source import Location, user_lines
from jaxdiff._explain import causes, names, sources
from jaxdiff._explain.discards import Discards, as_discarded
from jaxdiff._explain.execution import Entry, Execution, can_enter, is_loop
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.loops import INF, NAN, grade
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.origins import Origins, in_backward, singular_twin
from jaxdiff._explain.trail import bad_source, trail, zero_source

COMPILED = Cause(
    "nonfinite_result",
    "the result is not finite when compiled, but is when run one operation at a time.",
    "The compiler fuses and reorders arithmetic. Look for a difference that should be exactly 0 "
    "before a root, a logarithm or a division, and for values near the limits of the dtype.",
)
_LOST = Cause(
    "nonfinite_result",
    "the fault begins in this loop, but running its iterations again does not show where.",
    "Rounding may decide it. Call explain on fewer iterations, or with a wider dtype.",
)
_NOT_CONVERGED = Cause(
    "not_converged",
    "the iteration, or the linear solve for its derivative, did not converge.",
    "Check `success` in its result, and raise `max_steps` or `tol`, or damp the map.",
)
_FIXED_POINT = "jaxdiff.optimize.fixed_point"
_FILLERS = ("", "jnp.where", "jnp.select", "jnp.full", "jnp.full_like", "jnp.pad", "jnp.array")


class Blame:
    """Reads trails through the gradient's program against the loss's own."""

    def __init__(self, loss: Loss) -> None:
        self._paths = loss.paths
        self._origins = Origins(loss)
        self._discards = Discards(self._origins.forward, loss.moving)

    def finding(self, path: list[Entry], *, in_value: bool) -> Finding:
        """`path` runs from an output back to its origin."""
        path = _through_absorbed_overflow(path)
        found = self._of_computed(path) if path[-1].is_computed else self._of_given(path)
        birth = _birth(path)
        if birth is not None and found.phase == "forward" and in_value:
            where = _elsewhere(birth, found)
            found = _noting(found, f"It becomes NaN{where}.") if where else found
        entry = self._in_loss(path)
        if entry is None or (discard := self._discards.discarding(entry)) is None:
            return found
        if not in_value or in_backward(discard):
            return as_discarded(found, _elsewhere(discard, found))
        note = f"Multiplying by a mask{_elsewhere(discard, found)} does not remove it."
        return found if discard.record.flat else _noting(found, note)

    def _in_loss(self, path: list[Entry]) -> Entry | None:
        """The entry of the loss's own execution at which a trail began, if there is just one."""
        if not path[-1].is_computed and (given := self._origins.given(path[-1])) is not None:
            return given
        while path and (not path[-1].is_computed or (site := self._origins.site(path[-1])) is None):
            path = path[:-1]
        # Within a decomposition's derivative, all entries meet.
        if not path or site is None or site[1].record.on_matrices:
            return None
        return self._origins.entry(path, *site)

    def _of_given(self, path: list[Entry]) -> Finding:
        """The trail ends at an argument or a constant."""
        origin, links, birth = path[-1], path[-2::-1], _birth(path)
        value = causes.show(origin)
        leaf = None if origin.is_constant else self._paths[origin.node.position]
        used = next((link for link in links if not link.record.moves), None)
        if origin.grade == INF and birth is not None and causes.is_empty_row(birth):
            return _at(birth, causes.EMPTY_ROW)
        if leaf is not None or np.size(origin.execution[origin.node]) > 1:
            what = leaf or "an array that the function closes over"
            where = f" at {list(origin.at)}" if origin.at else ""
            cause = Cause(
                "nonfinite_input",
                f"non-finite input: {what} holds {value}{where}.",
                "Find the link that made it, or if it marks missing data, replace it before any "
                "arithmetic: jnp.where(mask, x, 0).",
            )
            reader = used or (links[0] if links else None)
            return cause.finding(path=leaf) if reader is None else _at(reader, cause, path=leaf)
        if not links:
            message = f"the function returns the constant {value}."
            return Cause("nonfinite_input", message, "Return a finite value.").finding()
        if (
            used is not None
            and origin.grade == INF
            and used.primitive in (P.reduce_max, P.reduce_min)
        ):
            hint = "Use jaxdiff.masked.max or min, with `empty` for this case."
            message = f"a mask selects nothing, so the extreme of what is left is {value}."
            return _at(used, Cause("empty_mask", message, hint))
        chosen = itertools.takewhile(lambda link: link.record.moves, links)
        reader = next((link for link in chosen if link.primitive is P.select_n), links[0])
        if origin.grade == INF and birth is not None:
            where = names.other_line(reader.step, reader.scope, _place(birth))
            message = f"the constant {value}{where} enters {birth.step.primitive}, which gives NaN."
            hint = "Select with jnp.where instead of computing with an infinite entry."
            return _at(birth, Cause("nonfinite_input", message, hint))
        site = self._origins.site(reader)
        if site is not None and isinstance(site[1].control, Custom):
            return self._of_rule(reader, *site, _of_constant(reader, value, site))
        return _at(reader, _of_constant(reader, value, None))

    def _of_computed(self, path: list[Entry]) -> Finding:
        origin = path[-1]
        if is_loop(origin.step):
            return _at(origin, _LOST)
        if can_enter(origin.step):
            return _at(origin, COMPILED)
        if (site := self._origins.site(origin)) is None:
            return _at(origin, causes.of_value(origin))
        if isinstance(site[1].control, Custom):
            if (twin := singular_twin(origin)) is not None:  # The rule only calls on JAX's own.
                return self._of_rule(twin, *site, causes.of_slope(twin, origin), sound=True)
            function = names.called(site[1], site[0].scope)
            if origin.primitive is P.custom_linear_solve and function == _FIXED_POINT:
                return self._of_rule(origin, *site, _NOT_CONVERGED)
            return self._of_rule(origin, *site, causes.of_value(origin))
        entry = self._origins.entry(path, *site)
        if entry.grade >= INF and (twin := singular_twin(entry)) is not None and twin != entry:
            found = _at(twin, causes.of_slope(twin, entry), phase="backward")
            return _noting(found, "The function takes this derivative itself.")
        if entry.grade >= INF and bad_source(entry) is None:
            return _at(entry, causes.of_value(entry))
        return _at(entry, causes.of_slope(entry, origin), phase="backward")

    def _of_rule(
        self, origin: Entry, execution: Execution, call: Step, cause: Cause, *, sound: bool = False
    ) -> Finding:
        """The fault lies in code that a derivative rule ran, of which the loss has no trace."""
        site = names.place(call, execution.scope)
        results = [np.asarray(execution[y]) for y in call.results if y.is_inexact]
        in_function = any(isinstance(step.control, Custom) for step in origin.execution.callers())
        forward = any((grade(x) >= INF).any() for x in results) and (
            in_function or not in_backward(origin)
        )
        phase = "forward" if forward else "backward"
        outside = set(user_lines(call, execution.scope))
        lines = user_lines(origin.step, origin.scope)
        inside = list(itertools.takewhile(lambda line: line not in outside, lines))
        if not inside:  # The rule is a library's.
            function = names.called(call, execution.scope)
            return _at(origin, cause, function, phase=phase, **site, iteration=execution.rows())
        if not (forward or sound) and names.has_users_rule(call, execution.scope):
            assert isinstance(call.control, Custom)
            name = call.control.function(call)[0]
            of = "" if name == compat.CUSTOM_GRADIENT else f" of `{name}`"
            cause = Cause(
                "custom_rule",
                f"the derivative rule{of} fails: {cause.message}",
                f"Correct the rule, and test it with jaxdiff.testing.check_grads. {cause.hint}",
            )
        own = _place(origin)
        if (own["file"], own["line"]) not in {line[:2] for line in inside}:
            return _at(origin, cause, phase=phase, **site)
        chain = [line for line in inside if line in own["calls"]]
        if "file" in site:
            chain += [Location(site["file"], site["line"], site["function"]), *site["calls"]]
        return _at(origin, cause, phase=phase, calls=tuple(chain))


def _at(entry: Entry, cause: Cause, function: str | None = None, /, **fields: Any) -> Finding:
    function = function or names.called(entry.step, entry.scope)
    if function is not None and not names.is_alias(function, entry.step.primitive.name):
        cause = cause._replace(message=f"in {function}, {cause.message}")
    index, operands = entry.at, tuple(x.value.item() for x in sources.operands(entry))
    if causes.is_spectral(entry):
        index, operands = _closest_pair(entry)
    known = {
        **_place(entry),
        "operation": entry.step.primitive.name,
        "phase": "forward",
        "index": index,
        "operands": operands,
        "iteration": entry.execution.rows(),
    }
    return cause.finding(**(known | fields))


def _through_absorbed_overflow(path: list[Entry]) -> list[Entry]:
    """Follows on where the fault is a zero that is really 1 / inf, and that inf an overflow."""
    if not path[-1].is_computed or (zero := causes.vanishing(path[-1])) is None:
        return path
    *_, last = trail(zero, zero_source)
    for operand in sources.operands(last):
        if operand.grade == INF:
            earlier = list(trail(operand, bad_source))
            if earlier[-1].is_computed and causes.of_value(earlier[-1]).kind == "overflow":
                return path + earlier
    return path


def _of_constant(reader: Entry, value: str, rule: tuple[Execution, Step] | None) -> Cause:
    """Libraries answer with a NaN of their own where they have no result."""
    function = names.called(reader.step, reader.scope) or ""
    if rule is not None:
        function = names.called(rule[1], rule[0].scope) or function
    if function.startswith("jaxdiff.masked.take"):
        return Cause("out_of_range", "an index that counts is out of range.", causes.INDEX_HINT)
    if function == _FIXED_POINT:
        return _NOT_CONVERGED
    if function in causes.SOLVERS:
        return causes.SINGULAR
    if function not in _FILLERS and not names.is_alias(function, reader.step.primitive.name):
        message = f"domain error: the result for these operands is {value}."
        return Cause("domain_error", message, f"Keep the operands within the domain of {function}.")
    hint = "Use a finite constant, or keep this entry from reaching the result."
    return Cause("nonfinite_input", f"the constant {value} reaches the result.", hint)


def _closest_pair(entry: Entry) -> tuple[tuple[int, ...], tuple[complex, ...]]:
    """The place of the first of two eigenvalues or singular values, and both of them."""
    values = np.asarray(entry.execution[entry.step.results[entry.primitive is P.eigh]])
    gaps = np.abs(values[..., :, None] - values[..., None, :])
    gaps[..., np.eye(values.shape[-1], dtype=bool)] = np.inf
    if entry.primitive is P.svd and gaps.min() > 0:
        at = sources.unravel(values.argmin(), values)
        return at, (values[at].item(),)
    pair = sources.unravel(gaps.argmin(), gaps)
    return pair[:-1], (values[pair[:-1]].item(), values[(*pair[:-2], pair[-1])].item())


def _birth(path: list[Entry]) -> Entry | None:
    """The step that first made a NaN."""
    first = next((link for link in reversed(path) if link.grade == NAN), None)
    return first if first is not None and first.is_computed else None


def _noting(found: Finding, sentence: str) -> Finding:
    return dataclasses.replace(found, message=f"{found.message} {sentence}")


def _elsewhere(entry: Entry, found: Finding) -> str:
    blamed = {"file": found.file, "line": found.line}
    return names.other_line(entry.step, entry.scope, blamed)


def _place(entry: Entry) -> dict[str, Any]:
    return names.place(entry.node.step, entry.scope)
