"""Seeded random compositions of the formulas, at points that are singular for every part."""

import functools

import numpy as np

from . import CASES
from .case import Case
from .oracle import derivatives
from .twins import jnp, lax, transforms

POOL = [case for case in CASES.values() if case.point.size <= 8]  # The oracle's cost is quadratic.

# Even in their first argument, and so smooth as functions of a norm.
EVEN = [
    "array_factor",
    "bessel_i0",
    "bessel_ratio",
    "einstein_heat_capacity",
    "log_cosh",
    "single_slit",
]

# Each keeps zero exactly, and has a regular Jacobian there.
INNER = {
    "linear": lambda m, u: m @ u,
    "expm1": lambda m, u: m @ jnp.expm1(u),
    "tanh": lambda m, u: jnp.tanh(m @ u),
    "quadratic": lambda m, u: m @ u + u * u[::-1],
}
OUTER = {
    "": lambda y: y,
    "sin": lambda y: jnp.sin(y + 0.5),
    "softplus": lambda y: jnp.log1p(jnp.exp(y / 4)),
    "hypot": lambda y: jnp.sqrt(1 + (y - 0.5) ** 2),
}


def _scan(f, x, other):
    return lax.scan(lambda total, x: (total / 2 + f(x), None), 0.0, jnp.stack([other, x]))[0]


# Each evaluates `f` at `x`, and may do so at another point too.
WRAPPERS = {
    "": lambda f, x, other: f(x),
    "vmap": lambda f, x, other: transforms.vmap(f)(jnp.stack([x, other])) @ jnp.array([1.0, 0.5]),
    "scan": _scan,
    "cond": lambda f, x, other: lax.cond(jnp.sum(x) < 1e4, f, jnp.sum, x),
    "checkpoint": lambda f, x, other: transforms.checkpoint(f)(x),
}


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def applied(name, argument):
    return f"{name}({argument})" if name else argument


def moved(rng, case, wrappers=WRAPPERS):
    """The name of a wrapped `case`, and that as a function of the step from its singular point."""
    wrapper = pick(rng, wrappers)
    signs = np.where(np.less(case.side, 0), -1, 1)

    def f(step):
        step = signs * step[: case.point.size]
        return WRAPPERS[wrapper](case.flat, case.point + step, case.nearby + step)

    return applied(wrapper, case.name), f


def on_first(case, x):
    return case(x, *map(jnp.array, case.args[1:]))


# A join returns a name, its parts, the size of a step, and a function that is singular at step 0.


def alone(rng):
    case = pick(rng, POOL)
    name, f = moved(rng, case)
    return name, [case], case.point.size, f


def arithmetic(rng):
    parts, sign = [pick(rng, POOL), pick(rng, POOL)], pick(rng, "+*")
    (first, f), (second, g) = (moved(rng, case) for case in parts)

    def fun(step):
        return f(step) + g(step[::-1]) if sign == "+" else f(step) * g(step[::-1])

    return f"{first} {sign} {second}", parts, max(case.point.size for case in parts), fun


def sharing_an_argument(rng):
    shape = pick(rng, [(), (2,), (3,)])
    pool = [case for case in POOL if np.array_equal(case.args[0], np.zeros(shape))]
    f, g = rng.choice(pool, 2, replace=False)

    def fun(step):
        x = step if shape else step[0]
        return (1 + on_first(f, x)) * on_first(g, x)

    return f"(1 + {f.name}(x)) * {g.name}(x)", [f, g], f.args[0].size, fun


def sharing_a_norm(rng):
    f, g = (CASES[name] for name in rng.choice(EVEN, 2, replace=False))

    def fun(step):
        r = jnp.linalg.norm(step)
        return on_first(f, r) / (1 + on_first(g, r))

    return f"{f.name}(r) / (1 + {g.name}(r))", [f, g], pick(rng, [2, 3]), fun


@functools.cache
def feeders():
    """The formulas that come to exactly 0 or 1, in floating point too, with that value."""
    rounded = {"bessel_i0", "determinant_of_a_ring_laplacian", "von_mises_normaliser"}
    values = {c: derivatives(c, c.point, 0)[0] for c in POOL if c.name not in rounded}
    return [(case, k) for case, y in values.items() for k in (0, 1) if abs(y - k) < 1e-18]


def feeding(rng):
    (source, value), sink = pick(rng, feeders()), pick(rng, [c for c in POOL if not np.any(c.side)])
    (first, f), (second, g) = moved(rng, source, ["", "cond", "checkpoint"]), moved(rng, sink)
    direction = rng.uniform(-1, 1, sink.point.size)

    def fun(step):
        return g(direction * (f(step) - value))

    return f"{second} of {first}", [source, sink], source.point.size, fun


JOINS = [alone, arithmetic, sharing_an_argument, feeding, arithmetic, sharing_a_norm]


def composition(seed):
    rng = np.random.default_rng(seed)
    name, parts, size, joined = JOINS[seed % len(JOINS)](rng)
    inner, outer, wrapper = (pick(rng, options) for options in (INNER, OUTER, WRAPPERS))
    # With a part at the edge of its domain, positive steps must map to positive steps.
    side = int(any(np.any(part.side) for part in parts))
    matrix = np.eye(size) + rng.uniform(0 if side else -1, 1, (size, size)) / (size + 1)
    point = rng.integers(-4, 5, size) / 4

    def whole(z):
        return OUTER[outer](joined(INNER[inner](matrix, z - point)))

    return Case(
        "Compositions",
        f"composition {seed}: {applied(wrapper, applied(outer, name))} after {inner}",
        lambda z: WRAPPERS[wrapper](whole, z, z),
        (point,),
        order=min(part.order for part in parts),
        vectors=any(part.vectors for part in parts),
        side=side,
    )
