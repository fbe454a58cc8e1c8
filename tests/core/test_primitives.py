"""The table of primitives keeps up with JAX, and its labels agree with JAX's derivatives."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdiff._core.ir import Program, all_steps, bind

UNLISTED = """
import jaxdiff._explain, jaxdiff._placement, jaxdiff._plan
from jax._src.interpreters import ad
from jaxdiff._core.compat import P
from jaxdiff._core.ir import CONTROLS
from jaxdiff._core.primitives import RECORDS

known = {*RECORDS, *CONTROLS, P.call_hi_primitive}
print(*sorted(p.name for p in {*ad.primitive_jvps, *ad.primitive_linearizations} - known))
print(*sorted(P.absent))
"""
# The primitives that only some supported versions of JAX have.
SOMETIMES = """
    acospi asinpi atan2pi atanpi cospi sinpi tanpi exp2m1 log2 log2p1 fma fmuladd polynomial
    one_minus_square pbroadcast_dynamic random_gamma_grad random_poisson raw_bits relayout
    xla_metadata_call with_memory_space_constraint
    box_get box_set new_box log_extend log_read new_log call closed_call
"""


def test_every_differentiable_primitive_has_a_record_or_an_adapter():
    # In a new process, where no other library has made primitives of its own.
    done = subprocess.run(
        [sys.executable, "-c", UNLISTED], capture_output=True, text=True, check=True
    )
    unlisted, absent = (set(line.split()) for line in done.stdout.split("\n")[:2])
    assert unlisted == set(), "declare these in jaxdiff/_core/primitives.py"
    assert absent <= set(SOMETIMES.split()), "JAX has no primitives of these names"


def convolve(groups):
    return lambda x, k: lax.conv_general_dilated(x, k, (1,), "SAME", feature_group_count=groups)


ROWS = np.array([[2, 0], [1, 1]])
PROGRAMS = {
    "entrywise": (lambda x, y: x * y, (2, 3), (1, 3)),
    "layout": (lambda x: jnp.broadcast_to(x.T[:, None], (4, 3, 2, 2))[..., :1].squeeze(3), (2, 3)),
    "reshape": (lambda x: lax.reshape(x, (3, 4, 2), (1, 2, 3, 0)), (2, 3, 2, 2)),
    "stack": (lambda x, y: jnp.unstack(jnp.stack([x, y], 1), axis=2)[1], (2, 3), (2, 3)),
    "pieces": (lambda x, y: jnp.split(jnp.concatenate([x, y], 1), 2, 1)[1], (2, 3), (2, 1)),
    "pad": (lambda x, y: lax.pad(x, y, [(0, 0, 0), (1, -1, 0)]), (2, 3), ()),
    "update": (lambda x, y: lax.dynamic_update_slice(x, y, (0, 1)), (2, 3), (2, 1)),
    "gather": (lambda x: jax.vmap(lambda x, i: x[i])(x, ROWS), (2, 3, 2)),
    "scatter": (
        lambda x, y: jax.vmap(lambda x, i, y: x.at[i].add(y))(x, ROWS, y),
        (2, 3, 2),
        (2, 2, 2),
    ),
    "reduce": (lambda x: x.prod(1) + jnp.cumsum(x, 2).max(1), (2, 3, 2)),
    "sort": (lambda x: lax.top_k(jnp.sort(x, 0), 2)[0], (2, 3)),
    "window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), "SAME"), (2, 3)),
    "fft": (lambda x: jnp.fft.rfft(x).real, (2, 4)),
    "dot": (lambda x, y: lax.dot_general(x, y, (((0,), (2,)), ((2,), (1,)))), (3, 2, 2), (4, 2, 3)),
    "ragged": (lambda x, y: lax.ragged_dot(x, y, jnp.array([1, 2], "int32")), (3, 2), (2, 2, 4)),
    "convolution": (convolve(1), (2, 2, 3), (4, 2, 2)),
    "groups": (convolve(2), (2, 2, 3), (4, 1, 2)),
    "triangular": (lambda a, b: lax.linalg.triangular_solve(a, b), (2, 3, 3), (2, 2, 3)),
    "eigh": (lambda a: lax.linalg.eigh(a)[1], (2, 2, 2)),
}


def jacobian(fun, x):
    basis = np.eye(x.size).reshape(-1, *x.shape)
    columns = np.asarray(lax.map(lambda t: jax.jvp(fun, (x,), (t,))[1], basis))
    return np.moveaxis(columns, 0, -1).reshape(*columns.shape[1:], *x.shape)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.heavy
def test_no_derivative_crosses_a_label(name):
    fun, *shapes = PROGRAMS[name]
    rng, checked = np.random.default_rng(0), 0
    for step in all_steps(Program.of(jax.make_jaxpr(fun)(*map(np.ones, shapes)))):
        floats = [i for i, x in enumerate(step.operands) if x.is_inexact]
        if step.record.axes is None or not floats or not step.results[0].is_inexact:
            continue
        values = [rng.uniform(1, 2, x.shape).astype(x.aval.dtype) for x in step.operands]
        for i in floats:

            def result(x, step=step, i=i, values=values):
                operands = [*values[:i], x, *values[i + 1 :]]
                return bind(step, operands)[0]

            if np.iscomplexobj(values[i]):
                continue
            (own, *_), other = step.labels[1], step.labels[0][i]
            linked = np.argwhere(jacobian(result, values[i]) != 0)
            for (a, x), (b, y) in itertools.product(enumerate(own), enumerate(other, len(own))):
                if x is not None and x == y:
                    np.testing.assert_array_equal(linked[:, a], linked[:, b], step.primitive.name)
                    checked += 1
    assert checked
