"""The checker's error rates over the public functions of JAX and optax.

Each function is called with the first of a few argument patterns that it accepts. `pytest -s`
prints the counts.
"""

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
    try:
        return jax.make_jaxpr(lambda *args: fun(*args))(*args)
    except Exception:
        return None


def library_calls():
    arrays = {**jd.to_device(HOST), "k": jax.random.key(0)}
    for module in MODULES:
        for name in sorted(set(dir(module)) - NOT_ARRAY_CODE):
            fun = getattr(module, name, None)
            if name.startswith("_") or not callable(fun) or inspect.isclass(fun):
                continue
            for pattern in ["k", "kv", "kvv"] if module is jax.random else PATTERNS:
                args = [arrays[letter] for letter in pattern]
                if traces(fun, *args):
                    yield f"{module.__name__}.{name}", fun, pattern, args
                    break


def optimiser_steps():
    x = jnp.ones((4, 4))
    for name in dir(optax):
        try:
            optimiser = getattr(optax, name)(0.1)
            state = optimiser.init(x)
        except Exception:
            continue
        yield f"optax.{name}", optimiser.update, [x, state, x]


def test_clean_programs_raise_at_most_one_false_alarm_in_250():
    programs = list(optimiser_steps())
    for name, fun, _, args in library_calls():

        def beside_harmless_numpy(*args, fun=fun):
            last = args[-1]
            return fun(*args), jnp.array([0.2, 0.3, 0.5]), last.reshape(np.array(last.shape, int))

        def gradient(*args, fun=fun):
            result, pullback = jax.vjp(fun, *args)
            return pullback(result)

        programs += [(name, beside_harmless_numpy, args), (f"gradient of {name}", gradient, args)]
    reports = {
        name: jd.check_placement(fun)(*args) for name, fun, args in programs if traces(fun, *args)
    }
    alarms = [name for name, report in reports.items() if report.findings]
    print(f"\n{len(alarms)} false alarms in {len(reports)} programs: {alarms}")
    assert len(reports) > 700
    assert len(alarms) <= len(reports) / 250, alarms


def test_at_least_97_percent_of_planted_arrays_are_found_at_their_line():
    found, missed, absent = [], [], []
    for name, fun, pattern, args in library_calls():
        for i, letter in enumerate(pattern):
            if letter not in HOST:
                continue
            planted = HOST[letter].copy()

            def faulty(*args, fun=fun, i=i, planted=planted):
                return fun(*args[:i], planted, *args[i + 1 :])

            if not (program := traces(faulty, *args)):
                continue
            lines = {finding.line for finding in jd.check_placement(faulty)(*args).findings}
            if lines == {faulty.__code__.co_firstlineno + 1}:
                found.append(name)
            else:
                # Functions such as `zeros_like` read only a shape, and leave no array to find.
                (missed if program.consts or lines else absent).append(name)
    print(f"\n{len(found)} found; missed: {missed}; not in the program: {absent}")
    assert len(found) > 500
    assert len(found) >= 0.97 * (len(found) + len(missed)), missed
