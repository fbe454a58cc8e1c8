"""Puts into words why one operation, given finite operands, has a bad result or a bad slope."""

from collections.abc import Sequence
from itertools import islice

import jax.numpy as jnp
import numpy as np

from jaxdiff._core.compat import P
from jaxdiff._core.primitives import Kind
from jaxdiff._core.report import line_name, number, short_name
from jaxdiff._core.source import Location
from jaxdiff._explain import names, sources, zeros
from jaxdiff._explain.execution import Entry
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.loops import INF, ZERO

SPECTRAL_HINT = (
    "Use jaxdiff.linalg.eigh or svd if the loss treats tied vectors alike; for a function of the "
    "matrix, jaxdiff.linalg.matrix_function, polar, low_rank or dominant_subspace."
)
INDEX_HINT = (
    "Correct the index. If it is padding, use jaxdiff.masked.take or take_along_axis with a mask."
)

SOLVERS = {f"jnp.linalg.{name}" for name in ("det", "inv", "slogdet", "solve")}

NOT_YOURS = "Change what you pass to"
DATA_HINT = (
    "Find the step that made it, or if it marks missing data, replace it before any arithmetic: "
    "jnp.where(mask, x, 0)."
)
_NORM_HINT = (
    "Use jaxdiff.norm, normalize, cdist, cosine_similarity or masked.std, which are finite at 0, "
    "or jaxdiff.squared_norm if the root is squared again."
)
_OPAQUE_HINT = "explain cannot see inside it. Call explain on the code that it runs."
_IN_LOGARITHMS = {
    P.logistic: "For log(1 - sigmoid(x)), write jax.nn.log_sigmoid(-x).",
    P.tanh: "For log(1 - tanh(x) ** 2), write 2 * (jnp.log(2) - x - jax.nn.softplus(-2 * x)).",
    P.exp: "For 1 - exp(x), write -jnp.expm1(x).",
    **dict.fromkeys((P.erf, P.erfc), "Use `logcdf` or `logsf` of jax.scipy.stats.norm."),
}
_ANGLES = ("jnp.arctan2", "jnp.angle")  # Their rules may take a norm.
_MEANS = {f"jnp.{name}" for name in ("mean", "var", "std", "nanmean", "nanvar", "nanstd")}
SINGULAR = Cause(
    "singular_matrix",
    "the matrix is singular, or too close to it.",
    "Regularise the matrix, as by adding a small multiple of the identity.",
)
UNKNOWN_TO_SAFE = Cause(
    "singular_point",
    "jaxdiff.safe cannot work out this derivative, and JAX's own may be wrong here.",
    "Keep the singular formula in one piece, with no loop, checkpoint or index within it, or write "
    "its Taylor series near the point. Call explain without safe to see the line.",
)
EMPTY_ROW = Cause(
    "empty_mask",
    "every entry of a row is -inf, as when all are masked, so its softmax or logsumexp is not "
    "finite.",
    "Use jaxdiff.masked.softmax, log_softmax or logsumexp, which define an empty row.",
)


def of_value(entry: Entry) -> Cause:
    """Why a step made this NaN or infinity."""
    step, met = entry.step, sources.operands(entry)
    primitive, name, result = step.primitive, step.primitive.name, show(entry)
    if cause := _of_matrix(entry):
        return cause
    if primitive in (P.gather, P.scatter):
        message = (
            f"an index is out of range for shape {step.operands[0].aval.shape}, so JAX fills in"
        )
        return Cause("out_of_range", f"{message} {result}.", INDEX_HINT)
    if (zero := vanishing(entry)) is not None:
        return _of_zero(entry, zero)
    if step.record.domain and not (primitive is P.pow and entry.grade == INF):
        hint = f"Correct the operand, or keep it in range.{_alternative(entry)}"
        message = f"domain error: {call(entry)} is {result}; it needs {step.record.domain}."
        return Cause("domain_error", message, hint)
    if step.record.grows:
        what = call(entry) if met else name
        return Cause("overflow", f"{what} overflows {_range(entry)}.", _overflow_hint(entry))
    if step.record.kind is Kind.ENTRYWISE:
        hint = "Keep the operands within the function's domain."
        return Cause("domain_error", f"domain error: {call(entry)} is {result}.", hint)
    return Cause("nonfinite_result", f"{name} returns {result} from finite operands.", _OPAQUE_HINT)


def of_slope(entry: Entry, origin: Entry) -> Cause:
    """Why the derivative of a finite entry is not finite. `origin` is where that began."""
    primitive, name, met = entry.primitive, entry.step.primitive.name, sources.operands(entry)
    if entry.grade >= INF and all(x.grade < INF for x in met):
        return of_value(entry)
    if is_spectral(entry):
        values = (
            "singular values are equal, or one is 0"
            if primitive is P.svd
            else "eigenvalues are tied"
        )
        message = f"two {values}, and the derivative of {name}'s vectors divides by their gap."
        return Cause("tied_eigenvalues", message, SPECTRAL_HINT)
    if cause := _of_matrix(entry):
        return cause
    if entry.step.control:
        message = f"the backward pass of {name} gives {show(origin)}."
        return Cause("nonfinite_result", message, _OPAQUE_HINT)
    function = names.called(entry.step, entry.scope)
    if function == "jnp.hypot":
        return Cause("norm_at_zero", "a norm is 0, where it has no slope.", _NORM_HINT)
    is_root = primitive in (P.sqrt, P.pow, P.cbrt) and function not in _ANGLES
    if is_root and met and met[0].grade == ZERO:
        path = zeros.zero_trail(met[0])
        if zeros.is_running_mean(met[0]):
            message = "a running mean of squares is 0, where its square root has infinite slope."
            hint = "Add a small constant under the root: in optax's Adam, that is `eps_root`."
            return Cause("singular_point", message, hint)
        if primitive is not P.cbrt and zeros.is_norm(path, rooted=True):
            message = (
                f"a norm is 0{zeros.underflowed(path)}, where its square root has infinite slope."
            )
            return Cause("norm_at_zero", message, _NORM_HINT)
    if primitive is P.div and met and origin.primitive is P.integer_pow:
        message = f"the derivative of {call(entry)} squares the divisor, and overflows"
        hint = "Use jaxdiff.divide or jaxdiff.normalize, which never form the square."
        return Cause("overflow", f"{message} {_range(origin)}.", hint)
    if met and (vanishing(origin) is not None or origin.grade != INF):
        slope = "an infinite slope" if origin.grade == INF else "no derivative"
        hint = "Keep the operand away from this point, or give the whole expression its own rule "
        hint += f"with jaxdiff.custom_vjp.{_alternative(entry)}"
        return Cause("singular_point", f"{call(entry)} is finite but has {slope}.", hint)
    hint = (
        "The gradient explodes. Rescale the loss or the inputs, use a wider dtype, or shorten the "
        "chain of steps that is differentiated; clipping afterwards comes too late."
    )
    return Cause("overflow", f"the gradient overflows {_range(origin)} at {name}.", hint)


def of_refusal(entry: Entry) -> Cause:
    """Why one of jaxdiff's decompositions answers with NaN."""
    if names.called(entry.step, entry.scope) == "jaxdiff.linalg.qr":
        message = "a column depends on those before it, and the loss needs its arbitrary vector."
        return SINGULAR._replace(message=message)
    message = (
        "values are tied, or a singular value is 0, and the derivative needs the motion of vectors "
        "that this leaves arbitrary."
    )
    hint = (
        "Treat tied vectors alike, as jaxdiff.linalg.matrix_function, polar, low_rank and "
        "dominant_subspace do, or split the tie."
    )
    return Cause("tied_eigenvalues", message, hint)


def in_package(cause: Cause, package: str, line: Location) -> Cause:
    """The same cause in code that the user does not edit. Only advice about data still holds."""
    place = f"{package}'s `{line.function}` ({line_name(short_name(line.file), line.line)})"
    hint = f"{NOT_YOURS} {package}, so that it does not meet this case."
    hint += f" {cause.hint}" * cause.hint.startswith((SINGULAR.hint, DATA_HINT))
    hint = cause.hint if cause.kind in ("custom_rule", "nonfinite_result") else hint
    return Cause(cause.kind, f"{cause.message} That is in {place}.", hint)


def vanishing(entry: Entry) -> Entry | None:
    """The zero that a step divides by, or takes the logarithm of."""
    primitive, met = entry.primitive, sources.operands(entry)
    if primitive not in (P.div, P.rem, P.rsqrt, P.integer_pow, P.pow, P.log, P.log2) or not met:
        return None
    zero = met[1 if primitive in (P.div, P.rem) else 0]
    return zero if zero.grade == ZERO else None


def is_spectral(entry: Entry) -> bool:
    return entry.record.on_matrices and entry.record.singular


def is_empty_row(entry: Entry) -> bool:
    """Whether this is -inf minus -inf, as in a softmax that subtracts the maximum of nothing."""
    return entry.primitive is P.sub and all(x.value == -np.inf for x in sources.operands(entry))


def show(entry: Entry) -> str:
    return number(entry.value.item()).replace("nan", "NaN")


def _of_zero(entry: Entry, zero: Entry) -> Cause:
    path = zeros.zero_trail(zero)
    last, is_log = path[-1], entry.primitive in (P.log, P.log2)
    event = f"{call(entry)} is {show(entry)}"
    makers = [x for x in (*path, *islice(zeros.ancestors(last), 3)) if x.is_computed]
    functions = {names.called(x.step, x.scope) or "" for x in makers}
    if any(name.endswith((".cdf", ".sf", ".ndtr")) for name in functions):
        hint = "Use the distribution's `logcdf` or `logsf`; `sf` is 1 - `cdf`."
        return Cause("underflow", f"{event}, because a probability rounds to 0 or 1.", hint)
    if not functions.isdisjoint(SOLVERS):
        return SINGULAR._replace(message=f"{event}, because {SINGULAR.message}")
    if last.primitive in (P.exp, P.exp2, P.logistic):
        operand = sources.operands(last)[0]
        if operand.grade == INF:
            return EMPTY_ROW
        where = names.other_line(last.step, last.scope, names.place(entry.step, entry.scope))
        return Cause(
            "underflow",
            f"{event}, because {call(last)} underflows to 0{where}.",
            "Stay in logarithms: jax.nn.log_softmax, log_sigmoid or logsumexp.",
        )
    if zeros.is_norm(path, rooted=False):
        return Cause(
            "norm_at_zero", f"{event}, because a norm is 0{zeros.underflowed(path)}.", _NORM_HINT
        )
    if last.primitive in (P.cumprod, P.integer_pow, P.mul, P.reduce_prod):
        hint = "Add logarithms instead of multiplying, or use a wider dtype."
        return Cause("underflow", f"{event}, because a product underflows to 0.", hint)
    if (limit := zeros.saturated(last)) is not None:
        message = f"{event}, because {call(limit)} rounds to {show(limit)}."
        return Cause("underflow", message, _IN_LOGARITHMS[limit.step.primitive])
    divided = sources.operands(entry)[0] if entry.primitive is P.div else None
    if zeros.is_count(path, divided) or names.called(entry.step, entry.scope) in _MEANS:
        ops = "logsumexp" if is_log else "mean, var or segment_mean"
        hint = f"Use jaxdiff.masked.{ops}, where an empty selection has a defined result."
        return Cause("empty_mask", f"{event}, because there is no entry to count.", hint)
    if not is_log:
        hint = "Use jaxdiff.divide(x, y, fill=...) if a zero divisor is expected here."
        if divided is not None and divided.grade == ZERO:
            hint += " If 0 / 0 stands for a limit, use a Taylor series there instead."
        return Cause("division_by_zero", f"division by zero: {event}.", hint)
    hint = "Keep the operand positive. To skip such entries, use jaxdiff.masked.apply."
    return Cause("domain_error", f"domain error: {event}.", hint)


def _alternative(entry: Entry) -> str:
    """One of our ops, if it computes what this step seems to."""
    made = [x.primitive for x in zeros.ancestors(entry)]
    if entry.primitive is P.acos and {P.dot_general, P.reduce_sum}.intersection(made):
        return " For the angle between two vectors, use jaxdiff.angle_between."
    if entry.primitive is not P.sqrt:
        return ""
    if P.eigh in made:
        return " For the root of a matrix, use jaxdiff.linalg.matrix_function."
    if {P.sub, P.dot_general, P.reduce_sum} <= set(made):
        return " For distances between points, use jaxdiff.cdist."
    is_variance = P.sub in made and made.count(P.reduce_sum) > 1
    return " For a standard deviation, use jaxdiff.masked.std." * is_variance


def of_library_rule(function: str, operands: Sequence[Entry]) -> Cause:
    """The function's value is sound, and its derivative is not."""
    called = f"{function}({', '.join(map(show, operands))})"
    hint = "Keep the operands away from this point, or write a rule with jaxdiff.custom_vjp."
    return Cause("singular_point", f"JAX's derivative of {called} is not finite.", hint)


def _of_matrix(entry: Entry) -> Cause | None:
    step = entry.step
    primitive = step.primitive
    if primitive is P.cholesky:
        hint = "Add a small multiple of the identity, or build the matrix as A Aᴴ plus a diagonal."
        return Cause("singular_matrix", "the matrix of cholesky is not positive definite.", hint)
    if primitive is P.qr:
        message = "the matrix of qr is rank-deficient, and its derivative inverts R."
        return Cause("singular_matrix", message, "Use jaxdiff.linalg.qr.")
    function = names.called(step, entry.scope)
    if function in ("jnp.linalg.solve", "jnp.linalg.inv"):
        return SINGULAR._replace(hint=f"{SINGULAR.hint} Or use jnp.linalg.lstsq or pinv.")
    if step.record.on_matrices or function in SOLVERS:
        return SINGULAR
    return None


def _overflow_hint(entry: Entry) -> str:
    step = entry.step
    if step.primitive in (P.exp, P.exp2, P.expm1, P.cosh, P.sinh):
        return (
            "Stay in logarithms (jax.nn.logsumexp, softmax, softplus or sigmoid), or subtract the "
            "maximum first."
        )
    if step.squared:
        return "For a norm, use jaxdiff.norm or normalize, which scale first. Or use a wider dtype."
    return "Rescale the operands, or use a wider dtype. In a loop, look for an unstable step."


def call(entry: Entry) -> str:
    """An entrywise operation with its operands, such as `log(0)`."""
    step, shown = entry.step, [show(x) for x in sources.operands(entry)]
    primitive = step.primitive
    symbols = {P.add: "+", P.add_any: "+", P.sub: "-", P.mul: "*", P.div: "/", P.rem: "%"}
    if primitive is P.integer_pow:
        return f"pow({shown[0]}, {step.params['y']})"
    if primitive is P.convert_element_type:
        return f"the cast of {shown[0]}"
    if primitive in symbols:
        return f" {symbols[primitive]} ".join(shown)
    return f"{primitive.name}({', '.join(shown)})"


def _range(entry: Entry) -> str:
    dtype = entry.node.aval.dtype
    return f"{dtype} (largest value {float(jnp.finfo(dtype).max):.3g})"
