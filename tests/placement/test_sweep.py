"""The checker makes no mistake on the public functions of JAX and optax.

Each function is called with the first of a few argument patterns that it accepts. `pytest -s`
prints the counts.
"""

import collections
import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import optax
import pytest

import jaxdiff as jd

MODULES = [
    *(jnp, jnp.linalg, jnp.fft, jax.nn, jax.random),
    *(jsp.special, jsp.linalg, jsp.signal, optax.losses),
]
NOT_ARRAY_CODE = {"save", "savez", "load", "fromfile", "set_printoptions", "printoptions"}
HOST = {"M": np.eye(3) / 2 + 0.1, "v": np.array([0.2, 0.3, 0.5]), "i": np.array([2, 0, 1])}
PATTERNS = ["vvv", "Mv", "vv", "MM", "vi", "M", "v", "ii"]


@pytest.fixture(autouse=True)
def lenient():
    """The sweep passes arguments blindly, also to deprecated functions."""
    with (
        warnings.catch_warnings(action="ignore"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def traces(fun, *args):
    """The jaxpr of a call that works. The checker then finds this trace in JAX's cache."""
    try:
        return jax.jit(fun).trace(*args).jaxpr
    except Exception:
        return None


@functools.cache
def library_calls():
    arrays, calls = {**jd.to_device(HOST), "k": jax.random.key(0)}, {}
    for module in MODULES:
        for name in sorted(set(dir(module)) - NOT_ARRAY_CODE):
            fun = getattr(module, name, None)
            if name.startswith("_") or not callable(fun) or inspect.isclass(fun) or fun in calls:
                continue
            for pattern in ["k", "kv", "kvv"] if module is jax.random else PATTERNS:
                args = [arrays[letter] for letter in pattern]
                if accepts(fun, args) and traces(lambda *args, fun=fun: fun(*args), *args):
                    calls[fun] = f"{module.__name__}.{name}", fun, pattern, args
                    break
    return list(calls.values())


def accepts(fun, args):
    """Whether the number of arguments fits, which is far quicker to learn than by tracing."""
    try:
        inspect.signature(fun).bind(*args)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


@functools.cache
def optimiser_steps():
    x, steps = jnp.ones((3, 3)), []
    for name in dir(optax):
        try:
            optimiser = getattr(optax, name)(0.1)
            state = jax.eval_shape(optimiser.init, x)
        except Exception:
            continue
        steps.append((f"optax.{name}", optimiser.update, [x, state, x]))
    return steps


def gradient_of(fun):
    def gradient(*args):
        result, pullback = jax.vjp(fun, *args)
        return pullback(result)

    return gradient


def plantings():
    """Each call with one array in NumPy; some of them under a gradient; and optimiser steps."""
    for n, (name, fun, pattern, args) in enumerate(library_calls()):
        slots = [i for i, letter in enumerate(pattern) if letter in HOST]
        if slots:
            i = slots[n % len(slots)]
            yield "gradient" if n % 5 == 0 else "call", name, fun, args, i, HOST[pattern[i]]
    for name, update, args in optimiser_steps()[::2]:
        yield "step", name, update, args, 0, HOST["M"]


def holds_an_array(traced):
    """Read from the jaxpr itself, inner ones included, so as not to trust the checker's walk.

    Any constant with an axis counts, whatever its type and whoever made it.
    """
    jaxpr = getattr(traced, "jaxpr", traced)
    atoms = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    values = [*getattr(traced, "consts", ()), *(getattr(x, "val", None) for x in atoms)]
    params = jax.tree.leaves([eqn.params for eqn in jaxpr.eqns])
    return any(np.ndim(x) > 0 for x in values) or any(
        holds_an_array(x) if hasattr(x, "eqns") else isinstance(x, np.ndarray | jax.Array)
        for x in params
    )


@pytest.mark.slow
def test_clean_programs_raise_no_alarm():
    programs = list(optimiser_steps())
    for n, (name, fun, _, args) in enumerate(library_calls()):

        def beside_harmless_numpy(*args, fun=fun):
            last = args[-1]
            return fun(*args), jnp.array([0.2, 0.3, 0.5]), last.reshape(np.array(last.shape, int))

        # A gradient traces the call as well, so one of the two is enough.
        if n % 2 == 0 and traces(gradient := gradient_of(fun), *args):
            programs.append((f"gradient of {name}", gradient, args))
        else:
            programs.append((name, beside_harmless_numpy, args))
    reports = {
        name: jd.check_placement(fun)(*args) for name, fun, args in programs if traces(fun, *args)
    }
    alarms = [name for name, report in reports.items() if report.findings]
    gradients = sum(name.startswith("gradient") for name in reports)
    print(
        f"\n{len(alarms)} false alarms in {len(reports)} programs, {gradients} gradients: {alarms}"
    )
    assert len(reports) > 500 and gradients > 150
    assert alarms == []


@pytest.mark.slow
def test_every_planted_array_is_found_at_its_line():
    found, wrong, absent = collections.Counter(), [], []
    for kind, name, fun, args, i, array in plantings():
        planted = array.copy()

        def faulty(*args, fun=fun, i=i, planted=planted):
            return fun(*args[:i], planted, *args[i + 1 :])

        checked = gradient_of(faulty) if kind == "gradient" else faulty
        if not (program := traces(checked, *args)):
            continue
        lines = {finding.line for finding in jd.check_placement(checked)(*args).findings}
        # Functions that read only a shape or a flag leave no array to find.
        expected = {faulty.__code__.co_firstlineno + 1} if holds_an_array(program) else set()
        if lines != expected:
            wrong.append((kind, name, lines, expected))
        elif expected:
            found[kind] += 1
        else:
            absent.append(name)
    print(f"\n{found.total()} found ({dict(found)}); {len(absent)} not in the program: {absent}")
    assert wrong == []
    assert found["call"] > 300 and found["gradient"] > 50 and found["step"] > 20
