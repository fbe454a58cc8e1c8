"""Puts into words why one operation, given finite operands, has a bad result or a bad slope."""

import jax.numpy as jnp
import numpy as np

from jaxdiff._core.report import number
from jaxdiff._core.walk import subjaxprs
from jaxdiff._explain import names, sources, zeros
from jaxdiff._explain.findings import Cause
from jaxdiff._explain.frames import Entry, aval
from jaxdiff._explain.loops import INF, ZERO
from jaxdiff._explain.origins import SPECTRAL
from jaxdiff._explain.trail import trail, zero_source

SPECTRAL_HINT = (
    "Use jaxdiff.linalg.eigh or svd if the loss treats tied vectors alike; for a function of the "
    "matrix, jaxdiff.linalg.matrix_function, polar, low_rank or dominant_subspace."
)
INDEX_HINT = (
    "Correct the index. If it is padding, use jaxdiff.masked.take or take_along_axis with a mask."
)

_DOMAINS = {
    "sqrt": "x ≥ 0",
    "rsqrt": "x > 0",
    "log": "x > 0",
    "log2": "x > 0",
    "log1p": "x > -1",
    "acos": "|x| ≤ 1",
    "asin": "|x| ≤ 1",
    "acosh": "x ≥ 1",
    "atanh": "|x| < 1",
    "erf_inv": "|x| < 1",
    "pow": "a base ≥ 0 or a whole exponent",
    "lgamma": "x not 0, -1, -2, …",
    "digamma": "x not 0, -1, -2, …",
}
_GROWING = sources.named(
    """add add_any conv_general_dilated convert_element_type cosh cumprod cumsum div dot_general exp
    exp2 expm1 fft integer_pow mul pow reduce_precision reduce_prod reduce_sum reduce_window_sum
    scatter-add sinh square sub"""
)
SOLVERS = {f"jnp.linalg.{name}" for name in ("det", "inv", "slogdet", "solve")}

_NORM_HINT = (
    "Use jaxdiff.norm, normalize, cdist, cosine_similarity or masked.std, which are finite at 0, "
    "or jaxdiff.squared_norm if the root is squared again."
)
_OPAQUE_HINT = "explain cannot see inside it. Call explain on the code that it runs."
_ANGLE_HINT = "For the angle between two vectors, use jaxdiff.angle_between."
SINGULAR = Cause(
    "singular_matrix",
    "the matrix is singular, or too close to it.",
    "Regularise the matrix, or use jnp.linalg.lstsq or pinv.",
)
EMPTY_ROW = Cause(
    "empty_mask",
    "every entry of a row is -inf, as when all are masked, so its softmax or logsumexp is not "
    "finite.",
    "Use jaxdiff.masked.softmax, log_softmax or logsumexp, which define an empty row.",
)


def of_value(entry: Entry) -> Cause:
    """Why an equation made this NaN or infinity."""
    eqn, met = entry.equation, sources.operands(entry)
    name, result = eqn.primitive.name, show(entry)
    if cause := _of_matrix(entry):
        return cause
    if name in ("gather", "scatter"):
        message = f"an index is out of range for shape {aval(eqn.invars[0]).shape}, so JAX fills in"
        return Cause("out_of_range", f"{message} {result}.", INDEX_HINT)
    if (zero := vanishing(entry)) is not None:
        return _of_zero(entry, zero)
    if name in _DOMAINS and not (name == "pow" and entry.grade == INF):
        hint = "Correct the operand, or keep it in range"
        hint += {
            "acos": f". {_ANGLE_HINT}",
            "sqrt": ". If rounding made it negative, use jaxdiff.cdist or jaxdiff.masked.std.",
        }.get(name, ", as with jax.nn.softplus or jnp.clip.")
        message = f"domain error: {_call(entry)} is {result}; it needs {_DOMAINS[name]}."
        return Cause("domain_error", message, hint)
    if name in _GROWING:
        what = _call(entry) if met else name
        return Cause("overflow", f"{what} overflows {_range(entry)}.", _overflow_hint(entry))
    if eqn.primitive.name in sources.ENTRYWISE:
        hint = "Keep the operands within the function's domain."
        return Cause("domain_error", f"domain error: {_call(entry)} is {result}.", hint)
    return Cause("nonfinite_result", f"{name} returns {result} from finite operands.", _OPAQUE_HINT)


def of_slope(entry: Entry, origin: Entry) -> Cause:
    """Why the derivative of a finite entry is not finite. `origin` is where that began."""
    name, met = entry.op, sources.operands(entry)
    if entry.grade >= INF and all(x.grade < INF for x in met):
        return of_value(entry)
    if name in SPECTRAL:
        values = (
            "singular values are equal, or one is 0" if name == "svd" else "eigenvalues are tied"
        )
        message = f"two {values}, and the derivative of {name}'s vectors divides by their gap."
        return Cause("tied_eigenvalues", message, SPECTRAL_HINT)
    if cause := _of_matrix(entry):
        return cause
    if any(subjaxprs(entry.equation)) and name not in _GROWING:
        message = f"the backward pass of {name} gives {show(origin)}."
        return Cause("nonfinite_result", message, _OPAQUE_HINT)
    if name in ("sqrt", "pow", "cbrt") and met and met[0].grade == ZERO:
        path = zeros.zero_trail(met[0])
        if name != "cbrt" and zeros.is_norm(path, rooted=True):
            message = (
                f"a norm is 0{zeros.underflowed(path)}, where its square root has infinite slope."
            )
            return Cause("norm_at_zero", message, _NORM_HINT)
    if name == "div" and met and origin.op == "integer_pow":
        message = f"the derivative of {_call(entry)} squares the divisor, and overflows"
        hint = "Use jaxdiff.divide or jaxdiff.normalize, which never form the square."
        return Cause("overflow", f"{message} {_range(origin)}.", hint)
    if met and (vanishing(origin) is not None or origin.grade != INF):
        slope = "an infinite slope" if origin.grade == INF else "no derivative"
        hint = "Keep the operand away from this point, or give the whole expression its own rule "
        hint += "with jaxdiff.custom_vjp." + (f" {_ANGLE_HINT}" if name == "acos" else "")
        hint += " For distances between points, use jaxdiff.cdist." if name == "sqrt" else ""
        return Cause("singular_point", f"{_call(entry)} is finite but has {slope}.", hint)
    hint = (
        "The gradient explodes. Rescale the loss or the inputs, use a wider dtype, or shorten the "
        "chain of steps that is differentiated; clipping afterwards comes too late."
    )
    return Cause("overflow", f"the gradient overflows {_range(origin)} at {name}.", hint)


def vanishing(entry: Entry) -> Entry | None:
    """The zero that an equation divides by, or takes the logarithm of."""
    name, met = entry.op, sources.operands(entry)
    if name not in ("div", "rem", "rsqrt", "integer_pow", "pow", "log", "log2") or not met:
        return None
    zero = met[1 if name in ("div", "rem") else 0]
    return zero if zero.grade == ZERO else None


def is_empty_row(entry: Entry) -> bool:
    """Whether this is -inf minus -inf, as in a softmax that subtracts the maximum of nothing."""
    return entry.op == "sub" and all(x.value == -np.inf for x in sources.operands(entry))


def show(entry: Entry) -> str:
    return number(entry.value.item()).replace("nan", "NaN")


def _of_zero(entry: Entry, zero: Entry) -> Cause:
    path = zeros.zero_trail(zero)
    steps = [step.op for step in path if step.eqn is not None]
    last, is_log = path[-1], entry.op.startswith("log")
    event = f"{_call(entry)} is {show(entry)}"
    if last.op in ("exp", "exp2", "logistic"):
        operand = sources.operands(last)[0]
        if operand.grade == INF:
            return EMPTY_ROW
        where = names.other_line(
            last.equation, last.frame.scope, names.place(entry.eqn, entry.frame.scope)
        )
        return Cause(
            "underflow",
            f"{event}, because {_call(last)} underflows to 0{where}.",
            "Stay in logarithms: jax.nn.log_softmax, log_sigmoid or logsumexp.",
        )
    if zeros.is_norm(path, rooted=False):
        return Cause(
            "norm_at_zero", f"{event}, because a norm is 0{zeros.underflowed(path)}.", _NORM_HINT
        )
    if last.op in ("cumprod", "integer_pow", "mul", "reduce_prod"):
        hint = "Add logarithms instead of multiplying, or use a wider dtype."
        return Cause("underflow", f"{event}, because a product underflows to 0.", hint)
    if last.op == "sub" and any(_made_by(x) == "logistic" for x in sources.operands(last)):
        hint = "For log(1 - sigmoid(x)), write jax.nn.log_sigmoid(-x)."
        return Cause("underflow", f"{event}, because a sigmoid rounds to 1.", hint)
    if zeros.is_count(path, steps):
        ops = "logsumexp" if is_log else "mean, var or segment_mean"
        hint = f"Use jaxdiff.masked.{ops}, where an empty selection has a defined result."
        return Cause("empty_mask", f"{event}, because a mask selects nothing.", hint)
    if not is_log:
        hint = "Use jaxdiff.divide(x, y, fill=...) if a zero divisor is expected here."
        return Cause("division_by_zero", f"division by zero: {event}.", hint)
    hint = "Keep the operand positive, or use jax.nn.log_softmax on logits. To skip such "
    return Cause(
        "domain_error", f"domain error: {event}.", hint + "entries, use jaxdiff.masked.apply."
    )


def _made_by(entry: Entry) -> str:
    return next(trail(entry, zero_source)).op


def _of_matrix(entry: Entry) -> Cause | None:
    eqn = entry.equation
    name = eqn.primitive.name
    if name == "cholesky":
        hint = "Add a small multiple of the identity, or build the matrix as A Aᴴ plus a diagonal."
        return Cause("singular_matrix", "the matrix of cholesky is not positive definite.", hint)
    if name == "qr":
        message = "the matrix of qr is rank-deficient, and its derivative inverts R."
        return Cause("singular_matrix", message, "Use jaxdiff.linalg.qr.")
    if name in sources.MATRIX_OPS or names.called(eqn, entry.frame.scope) in SOLVERS:
        return SINGULAR
    return None


def _overflow_hint(entry: Entry) -> str:
    eqn = entry.equation
    if eqn.primitive.name in ("exp", "exp2", "expm1", "cosh", "sinh"):
        return (
            "Stay in logarithms (jax.nn.logsumexp, softmax, softplus or sigmoid), or subtract the "
            "maximum first."
        )
    if zeros.squared_operand(eqn):
        return "For a norm, use jaxdiff.norm or normalize, which scale first. Or use a wider dtype."
    return "Rescale the operands, or use a wider dtype. In a loop, look for an unstable step."


def _call(entry: Entry) -> str:
    """An entrywise operation with its operands, such as `log(0)`."""
    eqn, shown = entry.equation, [show(x) for x in sources.operands(entry)]
    name = eqn.primitive.name
    symbols = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}
    if name == "integer_pow":
        return f"pow({shown[0]}, {eqn.params['y']})"
    if name == "convert_element_type":
        return f"the cast of {shown[0]}"
    return f" {symbols[name]} ".join(shown) if name in symbols else f"{name}({', '.join(shown)})"


def _range(entry: Entry) -> str:
    dtype = entry.atom.aval.dtype
    return f"{dtype} (largest value {float(jnp.finfo(dtype).max):.3g})"
