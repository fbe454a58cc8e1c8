"""Puts into words why a step's derivative misses the slope that the function has."""

import jax.numpy as jnp

from jaxdiff._core.compat import P
from jaxdiff._core.custom import Custom
from jaxdiff._core.primitives import Kind
from jaxdiff._core.report import Finding
from jaxdiff._explain import causes, names, sources
from jaxdiff._explain.blame import at_entry
from jaxdiff._explain.execution import Entry
from jaxdiff._explain.findings import Cause

_SERIES = (
    "Give the branch the right slope with a Taylor series, as in jnp.where(x == 0, 1 + x / 2, ...) "
    "for expm1(x) / x, or write a rule with jaxdiff.custom_vjp."
)
_OWN_RULE = "Give the whole expression its own rule with jaxdiff.custom_vjp."


def finding(entry: Entry, claim: float, slope: float) -> Finding:
    """`claim` and `slope` are the gradient's and the function's, along one direction."""
    cause = _cause(entry)
    claim, slope = (x if slope >= 0 else -x for x in (claim, slope))
    measured = (
        f"Along one direction the gradient gives {claim + 0:.3g}, and the values {slope:.3g}."
    )
    return at_entry(entry, cause._replace(message=f"{cause.message} {measured}"), phase="backward")


def _cause(entry: Entry) -> Cause:
    step, met = entry.step, sources.operands(entry)
    if isinstance(step.control, Custom) and names.has_users_rule(step, entry.scope):
        if names.package(step, entry.scope) is not None:
            message = "the derivative of this call is not the slope of its result."
            hint = "Look for a guard in the function that it runs, and check that it has converged."
            return Cause("wrong_gradient", message, hint)
        message = f"the derivative rule of `{step.control.function(step)[0]}` is not its slope."
        hint = "Correct the rule, and test it with jaxdiff.testing.check_grads."
        return Cause("wrong_gradient", message, hint)
    if step.primitive in (P.select_n, P.cond, P.convert_element_type, P.sign):
        message = (
            "a branch is taken only at or very near this point, and its slope is not the slope of "
            "the function around it."
        )
        return Cause("point_patch", message, _SERIES)
    if step.record.picks or step.record.kind is Kind.CHOICE or step.primitive is P.abs:
        message = (
            f"{step.primitive.name} has a kink here that the code around it cancels. The function "
            "is smooth, but the slope that JAX takes at the kink does not add up to its own."
        )
        return Cause("wrong_gradient", message, "Use a formula without the kink.")
    if isinstance(step.control, Custom):
        message = (
            "JAX's derivative for these operands is not the slope of the function around them."
        )
        return Cause("wrong_gradient", message, _OWN_RULE)
    limits = jnp.finfo(entry.node.aval.dtype)
    if step.primitive is P.div and abs(met[1].value.item()) > float(limits.max) ** 0.5:
        message = (
            f"the derivative of a division squares the divisor {causes.show(met[1])}, which "
            "overflows, so the divisor gets a zero gradient."
        )
        hint = "Use jaxdiff.divide or jaxdiff.normalize, which never form the square."
        return Cause("norm_overflow", message, hint)
    sizes = (abs(x.value.item()) for x in met if x.value != 0)
    if any(not float(limits.tiny) ** 0.25 < size < float(limits.max) ** 0.25 for size in sizes):
        message = f"the cotangent of {causes.call(entry)} underflows to 0 in {limits.dtype}."
        hint = "Use a wider dtype, or keep the operand in range"
        is_log = step.primitive in (P.log, P.log1p, P.log2)
        hint += ": stay in logarithms, with jax.nn.softplus or logsumexp." if is_log else "."
        return Cause("wrong_gradient", message, hint)
    message = (
        "a guard makes an operand jump at this point. The function is smooth all the same, but "
        "JAX gives it the slope that the guarded value has."
    )
    hint = "Use a Taylor series for the whole expression near this point."
    return Cause("point_patch", message, hint)
