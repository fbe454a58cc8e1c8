"""Turns the trail of one bad entry into a finding about an operation that the user wrote."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.ir import Step, all_steps
from jaxdiff._core.primitives import Kind, Linear
from jaxdiff._core.report import Finding
from jaxdiff._core.source import Location, is_installed, user_lines
from jaxdiff._explain import causes, names, sources
from jaxdiff._explain.discards import Discards, as_discarded, as_rejected
from jaxdiff._explain.execution import Entry, Execution
from jaxdiff._explain.failures import is_rejected
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.interpreter import can_enter, is_loop
from jaxdiff._explain.loops import INF, NAN, grade
from jaxdiff._explain.loss import Loss
from jaxdiff._explain.origins import Origins, in_backward, singular_twin
from jaxdiff._explain.trail import bad_source, trail, zero_source
from jaxdiff._explain.visits import in_function
from jaxdiff._rule.refusal import guard_p
from jaxdiff._safe.remainder import vanishing_p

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
        self._paths, self._moving = loss.paths, loss.moving
        self._origins = Origins(loss)
        self._discards = Discards(self._origins.forward, loss.moving)

    def finding(self, path: list[Entry], *, in_value: bool) -> Finding:
        """`path` runs from an output back to its origin."""
        path = self._after_meant_infinity(_through_absorbed_overflow(path))
        if path[-1].is_computed and path[-1].primitive is guard_p:
            return at_entry(path[-1], causes.of_refusal(path[-1]), phase="backward", index=None)
        entry = self._in_function(path[-1])
        if entry is None:
            found = self._of_computed(path) if path[-1].is_computed else self._of_given(path)
        elif entry.grade >= INF:
            found = at_entry(entry, causes.of_value(entry))
        else:
            found = at_entry(entry, causes.of_slope(entry, path[-1]), phase="backward")
        birth = _birth(path)
        if birth is not None and found.phase == "forward" and in_value:
            where = _elsewhere(birth, found)
            found = noting(found, f"It becomes NaN{where}.") if where else found
        entry = entry or self._in_loss(path)
        if not in_value and entry is not None and is_rejected(entry):
            return as_rejected(found)
        if entry is None or (discard := self._discards.discarding(entry)) is None:
            return found
        if not in_value or in_backward(discard):
            return as_discarded(found, _elsewhere(discard, found))
        note = f"Multiplying by a mask{_elsewhere(discard, found)} does not remove it."
        is_product = discard.record.linear is Linear.EACH
        return noting(found, note) if is_product and found.kind != "singular_matrix" else found

    def _after_meant_infinity(self, path: list[Entry]) -> list[Entry]:
        """A fixed infinity, such as log(0), is not at fault if one of JAX's rules fails on it."""
        origin, birth = path[-1], _birth(path)
        if birth is None or origin.grade != INF or (site := self._origins.site(birth)) is None:
            return path
        if origin.is_computed and (zero := causes.vanishing(origin)) is not None:
            *_, origin = trail(zero, zero_source)
        is_fixed = origin.is_constant or not (
            origin.is_computed or self._moving[origin.node.position]
        )
        execution, call = site
        is_rule = self._origins.has_rule(call) and not names.has_users_rule(call, execution.scope)
        if not is_fixed or not is_rule or any(np.isnan(execution[y]).any() for y in call.results):
            return path
        return path[: path.index(birth) + 1]

    def is_solver(self, loop: Entry) -> bool:
        """Whether a loop is a package's, or part of a function with a rule."""
        if names.package(loop.step, loop.scope) is not None:
            return True
        site = self._origins.site(loop)
        return site is not None and any(map(self._origins.has_rule, (site[1], *site[0].callers())))

    def of_stall(self, path: list[Entry]) -> Finding:
        """`path` runs from the NaN that stopped a loop back to its origin."""
        path = _through_absorbed_overflow(path)
        origin = self._in_function(path[-1]) or path[-1]
        found = at_entry(origin, causes.of_value(origin))
        return noting(found, "The solver gets no further, and gives up.")

    def _in_function(self, origin: Entry) -> Entry | None:
        """The loss's own entry for a fault that a rule met in running the function's code."""
        if not origin.is_computed or origin.record.kind is not Kind.ENTRYWISE:
            return None
        site = self._origins.site(origin)
        if site is None or not self._origins.has_rule(site[1]):
            return None
        execution, call = site
        if not names.has_users_rule(call, execution.scope) or _in_users_rule(origin, *site):
            return None
        return in_function(singular_twin(origin) or origin, *site)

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

    def _rows(self, entry: Entry) -> tuple[int, ...]:
        """The iterations of the loss's own loops. The backward pass of a rule has others."""
        site = self._origins.site(entry)
        in_rule = site is not None and self._origins.has_rule(site[1]) and in_backward(entry)
        return site[0].rows() if site is not None and in_rule else entry.execution.rows()

    def _of_given(self, path: list[Entry]) -> Finding:
        """The trail ends at an argument or a constant."""
        origin, links, birth = path[-1], path[-2::-1], _birth(path)
        value = causes.show(origin)
        leaf = None if origin.is_constant else self._paths[origin.node.position]
        used = next((link for link in links if not link.record.moves), None)
        if origin.grade == INF and birth is not None and causes.is_empty_row(birth):
            return at_entry(birth, causes.EMPTY_ROW)
        if leaf is not None or np.size(origin.execution[origin.node]) > 1:
            what = leaf or "an array that the function closes over"
            where = f" at {list(origin.at)}" if origin.at else ""
            cause = Cause(
                "nonfinite_input",
                f"non-finite input: {what} holds {value}{where}.",
                causes.DATA_HINT,
            )
            reader = used or (links[0] if links else None)
            if reader is None:
                return cause.finding(path=leaf)
            return at_entry(reader, cause, path=leaf, iteration=self._rows(reader))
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
            return at_entry(used, Cause("empty_mask", message, hint))
        chosen = itertools.takewhile(lambda link: link.record.moves, links)
        reader = next((link for link in chosen if link.primitive is P.select_n), links[0])
        if origin.grade == INF and birth is not None:
            where = names.other_line(reader.step, reader.scope, _place(birth))
            message = f"the constant {value}{where} enters {birth.step.primitive}, which gives NaN."
            hint = "Select with jnp.where instead of computing with an infinite entry."
            return at_entry(birth, Cause("nonfinite_input", message, hint))
        site = self._origins.site(reader)
        if site is not None and self._origins.has_rule(site[1]):
            return self._of_rule(reader, *site, _of_constant(reader, value, site))
        return at_entry(reader, _of_constant(reader, value, None))

    def _of_computed(self, path: list[Entry]) -> Finding:
        origin = path[-1]
        if origin.primitive is vanishing_p:
            found = at_entry(origin, causes.UNKNOWN_TO_SAFE)
            return dataclasses.replace(found, operation="jaxdiff.safe", operands=())
        if is_loop(origin.step):
            return at_entry(origin, _LOST)
        if can_enter(origin.step):
            return at_entry(origin, COMPILED)
        if (site := self._origins.site(origin)) is None:
            return at_entry(origin, causes.of_value(origin))
        if self._origins.has_rule(site[1]):
            met = self._entrywise_operands(origin, *site)
            if not met and (twin := singular_twin(origin)):  # The rule only calls on JAX's own.
                return self._of_rule(twin, *site, causes.of_slope(twin, origin), sound=True)
            function = names.called(site[1], site[0].scope)
            if origin.primitive is P.custom_linear_solve and function == _FIXED_POINT:
                return self._of_rule(origin, *site, _NOT_CONVERGED)
            if met:
                name = site[1].adapter(Custom).function(site[1])[0].lstrip("_")
                cause = causes.of_library_rule(name, met)
                fields = {"operation": name, "phase": "backward"}
                found = self._of_rule(origin, *site, cause)
                operands = tuple(x.value.item() for x in met)
                return dataclasses.replace(found, **fields, operands=operands)  # type: ignore[arg-type]
            return self._of_rule(origin, *site, causes.of_value(origin))
        entry = self._origins.entry(path, *site)
        if origin.primitive is entry.primitive and entry.grade < INF and origin.grade == NAN:
            found = at_entry(origin, causes.of_value(origin))
            return noting(found, "The compiler's rounding has moved the operand there.")
        if entry.grade >= INF and (twin := singular_twin(entry)) is not None and twin != entry:
            found = at_entry(twin, causes.of_slope(twin, entry), phase="backward")
            return noting(found, "The function takes this derivative itself.")
        if entry.grade >= INF and bad_source(entry) is None:
            return at_entry(entry, causes.of_value(entry))
        return at_entry(entry, causes.of_slope(entry, origin), phase="backward")

    def _entrywise_operands(self, origin: Entry, execution: Execution, call: Step) -> list[Entry]:
        """What one of JAX's functions with a rule has met, if its own value there is sound."""
        shape = origin.node.shape
        if not isinstance(call.control, Custom):
            return []
        if names.has_users_rule(call, execution.scope) or names.is_own(call, execution.scope):
            return []
        if names.called(call, execution.scope) == "jnp.hypot":
            return []
        if any(x.shape not in (shape, ()) for x in (*call.operands, *call.results)):
            return []
        *met, result = (
            Entry(execution, x, origin.at[: len(x.shape)])
            for x in (*call.operands, call.results[0])
        )
        is_sound = result.grade < INF or (result.grade == INF and any(x.grade == INF for x in met))
        return met if is_sound else []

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
        inside = _lines_within(origin, execution, call)
        if not inside:  # The rule is a library's.
            function = names.called(call, execution.scope)
            return at_entry(
                origin, cause, function, phase=phase, **site, iteration=execution.rows()
            )
        is_users = _in_users_rule(origin, execution, call)
        if is_users and not (forward or sound) and isinstance(call.control, Custom):
            name, file, _ = call.control.function(call)
            is_wrapper = name == compat.CUSTOM_GRADIENT or is_installed(file or "")
            of = "" if is_wrapper else f" of `{name}`"
            cause = Cause(
                "custom_rule",
                f"the derivative rule{of} fails: {cause.message}",
                f"Correct the rule, and test it with jaxdiff.testing.check_grads. {cause.hint}",
            )
        own, rows = _place(origin), origin.execution.rows() if is_users else self._rows(origin)
        is_packages = is_installed(own["file"]) and not is_installed(site.get("file", own["file"]))
        if is_packages or (own["file"], own["line"]) not in {line[:2] for line in inside}:
            return at_entry(origin, cause, phase=phase, **site, iteration=rows)
        chain = [line for line in inside if line in own["calls"]]
        if "file" in site:
            chain += [Location(site["file"], site["line"], site["function"]), *site["calls"]]
        return at_entry(origin, cause, phase=phase, calls=tuple(chain), iteration=rows)


def _lines_within(origin: Entry, execution: Execution, call: Step) -> list[Location]:
    """The lines between an entry and the call of the function whose rule made it."""
    outside = set(user_lines(call, execution.scope))
    lines = user_lines(origin.step, origin.scope)
    return list(itertools.takewhile(lambda line: line not in outside, lines))


def _in_users_rule(origin: Entry, execution: Execution, call: Step) -> bool:
    """Whether a line of the user's led to an entry, which the function itself does not run."""
    own = {x[:2] for x in _lines_within(origin, execution, call) if not is_installed(x.file)}
    if not own or not names.has_users_rule(call, execution.scope):
        return False
    return bool(own - {x[:2] for step in all_steps(call.body) for x in user_lines(step, None)})


def at_entry(entry: Entry, cause: Cause, function: str | None = None, /, **fields: Any) -> Finding:
    function = function or names.called(entry.step, entry.scope)
    if function is not None and not names.is_alias(function, entry.step.primitive.name):
        cause = cause._replace(message=f"in {function}, {cause.message}")
    if (package := names.package(entry.step, entry.scope)) is not None:
        cause = causes.in_package(cause, package, next(user_lines(entry.step, entry.scope)))
    index, operands = entry.at, tuple(x.value.item() for x in sources.operands(entry))
    if causes.is_spectral(entry):
        index, operands = _closest_pair(entry)
    known = {
        **_place(entry),
        "operation": entry.step.primitive.name,
        "phase": "backward" if in_backward(entry) else "forward",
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
    if (package := names.package(reader.step, reader.scope)) is not None:
        message = f"the result is filled with {value}, as is usual where there is none."
        hint = f"Check the status that {package} returns, and that the operands lie in its domain."
        return Cause("nonfinite_result", message, hint)
    if function not in _FILLERS and not names.is_alias(function, reader.step.primitive.name):
        message = f"domain error: the result for these operands is {value}."
        return Cause("domain_error", message, f"Keep the operands within the domain of {function}.")
    hint = "Use a finite constant, or keep this entry from reaching the result."
    return Cause("nonfinite_input", f"the constant {value} reaches the result.", hint)


def is_users_filler(reader: Entry) -> bool:
    """Whether it is the user's own code that puts a constant here."""
    function = names.called(reader.step, reader.scope) or ""
    return function in _FILLERS and names.package(reader.step, reader.scope) is None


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


def noting(found: Finding, sentence: str) -> Finding:
    return dataclasses.replace(found, message=f"{found.message} {sentence}")


def _elsewhere(entry: Entry, found: Finding) -> str:
    blamed = {"file": found.file, "line": found.line}
    return names.other_line(entry.step, entry.scope, blamed)


def _place(entry: Entry) -> dict[str, Any]:
    return names.place(entry.node.step, entry.scope)
