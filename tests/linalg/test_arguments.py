"""Shapes, dtypes, non-finite input and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.linalg.oracle import quick_jit

linalg = jd.linalg
TRUNCATIONS = "truncated_eigh", "dominant_subspace", "truncated_svd", "low_rank"
HERMITIAN = "eigh", "truncated_eigh", "dominant_subspace", "matrix_function"


def call(name, a):
    extra = {"matrix_function": (jnp.exp,), "align": (a,)} | dict.fromkeys(TRUNCATIONS, (2,))
    return getattr(linalg, name)(a, *extra.get(name, ()))


@pytest.mark.parametrize("name", ["truncated_eigh", "truncated_svd", "qr", "matrix_function"])
@pytest.mark.heavy
def test_a_nan_spoils_its_own_matrix_and_zeros_spoil_nothing(name):
    a = np.stack([np.diag([3, 2, x]) for x in (np.nan, np.inf, 2, 0)] + [np.zeros((3, 3))])

    def run(a):
        results, pullback = jax.vjp(lambda a: call(name, a), a)
        return results, pullback(jax.tree.map(jnp.ones_like, results))

    for x in jax.tree.leaves(quick_jit(run)(a)):
        assert np.isnan(x[:2]).all() and np.isfinite(x[2:]).all()


@pytest.mark.parametrize("name", linalg.__all__)
@pytest.mark.heavy
def test_dtypes_and_batch_axes(name):
    for given, returned in (jnp.bfloat16, jnp.bfloat16), (jnp.int32, jnp.float32):
        a = jax.ShapeDtypeStruct((2, 0, 3, 3), given)
        for x in jax.tree.leaves(jax.eval_shape(lambda a: call(name, a), a)):
            assert x.dtype == returned and x.shape[:2] == (2, 0)


@pytest.mark.parametrize("name", linalg.__all__)
def test_the_core_has_the_name_and_first_operand_that_the_tools_look_for(name):
    jaxpr = jax.make_jaxpr(lambda a: call(name, a))(np.eye(3)).jaxpr
    assert jaxpr.eqns[-1].params["name"] == f"_linalg_{name}"
    assert jaxpr.eqns[-1].invars[0] is jaxpr.invars[0]


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("eigh", (0, 0), [(0,), (0, 0)]),
        ("matrix_function", (0, 0), [(0, 0)]),
        ("svd", (3, 0), [(3, 0), (0,), (0, 0)]),
        ("qr", (0, 3), [(0, 0), (0, 3)]),
        ("polar", (0, 3), [(0, 3), (3, 3)]),
    ],
)
def test_empty_matrices(name, shape, expected):
    a = np.zeros(shape)
    tangents = jax.eval_shape(lambda a: jax.jvp(lambda a: call(name, a), (a,), (a,))[1], a)
    assert [x.shape for x in jax.tree.leaves(tangents)] == expected


@pytest.mark.parametrize("name", linalg.__all__)
def test_bad_matrices(name):
    with pytest.raises(ValueError, match=rf"linalg.{name}: .* \(3,\), but must be a matrix"):
        call(name, np.ones(3))
    with pytest.raises(TypeError, match=r"Convert it with jnp\.asarray"):
        call(name, [[1.0]])
    if name in HERMITIAN:
        with pytest.raises(ValueError, match=r"\(2, 3\), but must be square"):
            call(name, np.ones((2, 3)))


@pytest.mark.parametrize("name", TRUNCATIONS)
def test_bad_ranks(name):
    op = getattr(linalg, name)
    for k in (-1, 0, 4):
        with pytest.raises(ValueError, match=f"`k` is {k}, .* from 1 to 3"):
            op(np.eye(3), k)
    for k in (2.0, True, None):
        with pytest.raises(TypeError, match="`k` must be an integer"):
            op(np.eye(3), k)
    with pytest.raises(TypeError, match="static under jit"):
        jax.jit(op)(np.eye(3), 2)


@pytest.mark.parametrize(
    ("fun", "error", "message"),
    [
        ("exp", TypeError, "must be a function"),
        (lambda w: (w, w), TypeError, "must be a numeric array"),
        (lambda w: w * jnp.ones(3), ValueError, "one eigenvalue to one number"),
        (lambda w: w / w.sum(), ValueError, "each eigenvalue alone"),
        (jax.nn.softmax, ValueError, "each eigenvalue alone"),
        (lambda w: w - w[-1], ValueError, "each eigenvalue alone"),
        (jnp.cumsum, ValueError, "each eigenvalue alone"),
    ],
)
def test_bad_functions(fun, error, message):
    with pytest.raises(error, match=message):
        linalg.matrix_function(np.eye(3), fun)


def test_align_needs_equal_shapes():
    with pytest.raises(ValueError, match=r"\(3, 2\) and `reference` has \(3, 3\)"):
        linalg.align(np.eye(3, 2), np.eye(3))
