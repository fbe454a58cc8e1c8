"""The public `plan`: surveys the program, and lets JAX's own trace have the last word."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from jax.interpreters import partial_eval

from jaxdiff._core import compat
from jaxdiff._core.analysis import finish
from jaxdiff._core.arguments import positions_of
from jaxdiff._core.ir import Program, Scope
from jaxdiff._core.report import at
from jaxdiff._plan import blockers, modes, naming, residuals
from jaxdiff._plan.activity import Activities
from jaxdiff._plan.call import Call
from jaxdiff._plan.modes import Mode
from jaxdiff._plan.probe import unevaluable
from jaxdiff._plan.requests import Draft, in_order
from jaxdiff._plan.result import Plan
from jaxdiff._plan.survey import Survey, Visit

_MODES = {"grad": Mode.REVERSE, "jvp": Mode.FORWARD, "hessian": Mode.HESSIAN}

# JAX's reverse mode takes time for each path through the calls. Past both of these limits on its
# work, in steps and as a multiple of the program's size, it is not asked about the whole.
_MOST_WORK = 20_000
_MOST_REUSE = 10


def plan(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    mode: Literal["grad", "jvp", "hessian"] = "grad",
    has_aux: bool = False,
) -> Callable[..., Plan]:
    """Shows how JAX will build a derivative, what would stop it, and how much it keeps.

    Nothing is run or compiled, so any array argument can be a `jax.ShapeDtypeStruct`. `fun` is
    traced up to five times. The plan of `safe(fun)` is that of the rewritten program.

    A plan has a blocker exactly when JAX fails, because it also traces the real derivative. Code
    that the differentiated arguments do not reach blocks nothing. A Hessian is blocked by whatever
    blocks reverse mode, and by whatever blocks forward mode in the code of a custom rule.

    | Blocker | Obstacle | Blocks |
    |---|---|---|
    | `while_loop` | A `while_loop`, or a `fori_loop` with traced bounds. | reverse |
    | `custom_vjp` | A `jax.custom_vjp`. | forward |
    | `nonlinear_rule` | A `jaxdiff.custom_vjp` that is not linear in the cotangent. | forward |
    | `callback` | A callback or FFI call with a differentiated input. | all |
    | `callback` | Any `io_callback` in a `checkpoint`. | reverse |
    | `no_derivative` | An operation whose derivative rule is missing, or refuses this use. | all |
    | `no_transpose` | An operation or a `custom_jvp` rule that cannot be transposed. | reverse |
    | `closure` | A custom rule that closes over a traced value. | all |
    | `too_deep` | Calls nested too deeply for Python's recursion limit. | all |
    | `derivative_error` | Anything else that JAX or a rule raises. The message quotes it. | any |

    The plan is for the derivative as written. An outer `jit` can let `jax.jvp` pass an unused
    `jax.custom_vjp`, and the `vmap` in `jax.jacfwd` or `jax.jacrev` can fail for its own reasons.
    A rule that cannot be traced is a blocker, even if it works outside `jit`. In a very large
    program that calls the same functions many times, each operation is tried alone instead.

    Args:
        fun: The function. It must be traceable, as for `jax.jit`, and may return any pytree.
        argnums: The positions of the arguments to differentiate. Their float and complex leaves
            are differentiated, and the others are held fixed.
        mode: `"grad"` for reverse mode (`jax.grad`, `jax.vjp`), `"jvp"` for forward mode
            (`jax.jvp`), or `"hessian"` for forward over reverse (`jax.hessian`).
        has_aux: Whether `fun` returns `(result, aux)`, of which only `result` is differentiated.

    Returns:
        A function that takes the arguments of `fun` and returns a `Plan`.

    Examples:
        >>> @jax.jit
        ... def layer(x):
        ...     return jnp.sin(x)
        >>> def loss(x):
        ...     return jnp.sum(layer(layer(x)))
        >>> plan = jd.plan(loss)(jax.ShapeDtypeStruct((1000,), jnp.float32))
        >>> [(request.name, request.mode) for request in plan.requests]
        [('layer', 'reverse'), ('loss', 'reverse')]
        >>> plan.blockers, plan.residual_bytes
        ([], 8000)
    """
    if not callable(fun):
        raise TypeError(
            f"plan: expected a function, got {type(fun).__name__}. Write plan(fun)(*args)."
        )
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"plan: `mode` must be 'grad', 'jvp' or 'hessian', got {mode!r}.")
    positions = positions_of("plan", argnums)

    def planned(*args: Any, **kwargs: Any) -> Plan:
        return _plan(Call(fun, positions, has_aux, args, kwargs), mode)

    return planned


def _plan(call: Call, mode_name: str) -> Plan:
    mode, activity = _MODES[mode_name], Activities()
    name, location = call.function()
    survey = Survey(activity, search=False)
    visit = finish(survey.visit(call.scope, call.active, None, mode))
    whole = mode is Mode.FORWARD or visit.work <= max(_MOST_WORK, _MOST_REUSE * survey.size)
    tally, error = _attempt(call, mode) if whole else (None, None)
    if error is not None or not whole:
        visit = finish(Survey(activity, search=True).visit(call.scope, call.active, None, mode))
    found = visit.blockers
    if error is not None and tally is not None:
        # Only the Hessian's second pass failed. Some versions of JAX drop a rule inside `scan`,
        # which shows in the gradient's own code and nowhere else.
        gradient = call.trace(modes.reverse)
        second = finish(
            Survey(activity, search=True).visit(gradient, call.active, None, Mode.FORWARD)
        )
        kinds = {blocker.kind for blocker in found}
        found = found + [blockers.lost_rule(b) for b in second.blockers if b.kind not in kinds]
    if error is not None and not found:
        found = [blockers.refusal(f"`{name}`", error, location)]
    if not whole and not found:
        try:
            tally = finish(residuals.summed(visit))
        except Exception as error:
            found = [blockers.refusal(f"`{name}`", error, location)]
    found = [dataclasses.replace(b, **at(location)) if b.file is None else b for b in found]

    arguments = naming.signature(call.scope.program.inputs, call.active)
    root = Draft(name, mode, "function", arguments, location, tuple(visit.needs))
    if _only_calls(visit, root):
        root = root.needs[0]
    root.blocked = bool(found)
    rows = () if tally is None else tally.rows(call.argument_names())
    nbytes = None if tally is None else sum(row.nbytes for row in rows)
    return Plan(mode_name, in_order(root), found, nbytes, rows)


def _attempt(call: Call, mode: Mode) -> tuple[residuals.Tally | None, Exception | None]:
    """Traces the real derivative. Returns its residuals, if it gets that far, and its error."""
    tally = None
    try:
        if mode is Mode.FORWARD:
            _check_runnable(call.derivative(modes.forward))
            return residuals.tally(call.scope, []), None
        scope = call.derivative(residuals.kept)
        _check_runnable(scope)
        tally = residuals.tally(scope, scope.program.outputs[len(call.scope.program.outputs) :])
        if mode is Mode.HESSIAN:
            call.trace(lambda fun, primals: modes.hessian(fun, primals, last=True))
    except Exception as error:
        return tally, error
    return tally, None


def _check_runnable(derivative: Scope) -> None:
    """Raises if JAX would. It runs every outer step, and prunes what it compiles."""
    if next(unevaluable(derivative), None) is None:
        return
    jaxpr = compat.open_jaxpr(derivative.program.jaxpr)[0]
    eager = [y for eqn in jaxpr.eqns for y in eqn.outvars]
    pruned, _ = partial_eval.dce_jaxpr(jaxpr.replace(outvars=eager), True)
    for _, _, error in unevaluable(Scope(Program.of(pruned))):
        raise error or TypeError("Forward mode reaches a jax.custom_vjp function.")


def _only_calls(visit: Visit, root: Draft) -> bool:
    """Whether the function is itself jitted, checkpointed or the like, and so has a request."""
    if len(visit.scope.program.steps) != 1 or len(root.needs) != 1:
        return False
    return root.needs[0].name == root.name
