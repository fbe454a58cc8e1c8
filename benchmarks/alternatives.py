"""`safe` and `explain` beside what users do without them, on one set of losses, against mpmath.

A loss takes the places where it can be repaired by hand as arguments: its `norm`, and the `inner`
half of a double `where`. `# fault` marks the line that a tool should name.
"""

import contextlib
import dataclasses
import functools
import inspect
import traceback

import jax
import numpy as np
import optax
from jax.experimental import checkify
from singular.case import cases
from singular.oracle import expected
from singular.twins import jnp
from singular.verdicts import NON_FINITE, RIGHT, computed, defaults, verdict
from timing import machine, print_header, print_row

import jaxdiff as jd

at = cases("Alternatives")


def plain_norm(v):
    return jnp.linalg.norm(v, axis=-1)


def guarded_norm(v):
    squares = jnp.sum(v**2, -1)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def unguarded(keep, x):
    return x


def guarded(keep, x):
    return jnp.where(keep, x, 1)


BY_HAND = {
    "Double `where`": {"norm": guarded_norm, "inner": guarded},
    "`optax.safe_norm`": {"norm": lambda v: optax.safe_norm(v, 0.0, axis=-1), "inner": guarded},
}


@at([-1.0, 4.0])
def root_under_a_mask(x, inner=unguarded):
    root = jnp.sqrt(inner(x > 0, x))  # fault
    return jnp.sum(jnp.where(x > 0, root, 0))


@at([[0.0, 0.0], [1.0, 2.0]], exact=lambda x: 2 / plain_norm(x[0] - x[1]))
def pairs_without_the_diagonal(x, norm=plain_norm, inner=unguarded):
    apart = ~np.eye(2, dtype=bool)
    r = norm(x[:, None] - x[None])  # fault
    energy = 1 / inner(apart, r)  # fault
    return jnp.sum(jnp.where(apart, energy, 0))


@at([-800.0, 1.0])
def overflow_in_a_branch_not_taken(x, inner=unguarded):
    high = 1 / (1 + jnp.exp(-inner(x > 0, x)))  # fault
    low = jnp.exp(x) / (1 + jnp.exp(x))
    return jnp.sum(jnp.where(x > 0, high, low))


@at([0.0, 0.0])
def kernel_at_zero_distance(x, norm=plain_norm):
    r = 5**0.5 * norm(x)  # fault
    return (1 + r + r**2 / 3) * jnp.exp(-r)


@at([0.0, 0.0, 0.0])
def rotation_at_the_identity(w, norm=plain_norm, inner=unguarded):
    angle, p = norm(w), jnp.array([1.0, -2.0, 0.5])  # fault
    axis = w / inner(angle > 0, angle)  # fault
    along = axis * (axis @ p)
    turned = along + (p - along) * jnp.cos(angle) + jnp.cross(axis, p) * jnp.sin(angle)
    return jnp.where(angle > 0, turned, p)[0]  # fault


@at(0.0)
def guarded_ratio_at_zero(x, inner=unguarded):
    ratio = jnp.expm1(x) / inner(x != 0, x)  # fault
    return jnp.where(x == 0, 1, ratio)  # fault


@at(0.0)
def stable_softplus_at_zero(z):
    ramp = jnp.maximum(z, 0)  # fault
    return ramp + jnp.log1p(jnp.exp(-abs(z)))  # fault


@at([[1.0, 0.0], [0.0, 1.0]], order=1)
def matrix_logarithm_at_a_tie(a):
    w, v = jnp.linalg.eigh(a)  # fault
    return (v * jnp.log(w) @ v.T)[0, 1]


@at([-1.0, 4.0])
def sound_with_a_discarded_nan(x):
    return jnp.sum(jnp.where(x > 0, jnp.log(x), 0))


CASES = [x for x in list(globals().values()) if dataclasses.is_dataclass(x)]


def outcome(case, fun):
    """What is wrong with the first order of derivative that is not right."""
    found = computed(dataclasses.replace(case, fun=fun), case.point)
    results = map(verdict, found[1:], expected(case)[1:])
    for prefix, result in zip(("", "Hessian "), results, strict=False):
        if result != RIGHT:
            return prefix + ("NaN" if result == NON_FINITE else "**wrong**")
    return "right"


def repaired_by_hand(case, name):
    places = inspect.signature(case.fun).parameters.keys() & BY_HAND[name].keys()
    if not places or ("norm" in name and "norm" not in places):
        return "–"
    fun = functools.partial(case.fun, **{place: BY_HAND[name][place] for place in places})
    return outcome(case, fun)


# Each finder returns the lines of its complaint's stack, innermost first, or None if it has none.


def debug_nans(fun, x):
    try:
        with jax.debug_nans(True), contextlib.redirect_stdout(None):
            jax.grad(fun)(x)  # Under `jit` it names fewer lines.
    except FloatingPointError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if error.__cause__:  # The backward pass attaches the stack of the forward one.
            frames += traceback.extract_tb(error.__cause__.__traceback__)
        return [frame.lineno for frame in reversed(frames) if frame.filename == __file__]


def float_checks(fun, x):
    error, _ = jax.jit(checkify.checkify(jax.grad(fun), checkify.float_checks))(x)
    if found := error.get_exception():
        return [f.line_num for f in found.traceback_info.frames if f.file_name == __file__]


def explain(fun, x):
    if findings := jd.explain(fun)(x).findings:
        return [place.line for place in (findings[0], *findings[0].calls)]


FINDERS = {"`jax_debug_nans`": debug_nans, "`checkify`": float_checks, "`explain`": explain}


def complaint(case, finder):
    source, first = inspect.getsourcelines(case.fun)
    is_fault = {line: "# fault" in text for line, text in enumerate(source, first)}
    with defaults("float64"):
        lines = finder(case.flat, jnp.asarray(case.point))
    if lines is None:
        return "silent"
    if not any(is_fault.values()):
        return "false alarm"
    named = [is_fault[line] for line in lines if line in is_fault]
    return "no line" if not named else "the line" if named[0] else "another line"


if __name__ == "__main__":
    print(machine())
    print_header("Loss", "JAX", *BY_HAND, "`safe`", *FINDERS)
    for case in CASES:
        plain, safe = outcome(case, case.fun), outcome(case, jd.safe(case.fun))
        by_hand = [repaired_by_hand(case, name) for name in BY_HAND]
        complaints = [complaint(case, finder) for finder in FINDERS.values()]
        name = case.name.replace("_", " ").capitalize().replace(" nan", " NaN")
        print_row([name, plain, *by_hand, safe, *complaints])
