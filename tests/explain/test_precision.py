"""Products that lose digits beside a tie. They do on a GPU, and with `--emulate-gpu`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdiff as jd
from tests.safe.test_precision import WEIGHTS, X, gram, read, span, true_gradient, with_vjp

slow = pytest.mark.slow
precise = functools.partial(jnp.matmul, precision="highest")


def is_coarse():
    x = jnp.float32(X)
    return not np.allclose(x @ x, precise(x, x), rtol=0, atol=1e-5)


def findings(loss, x=X, **options):
    report = jd.explain(loss, **options)(np.float32(x))
    return [found for found in report.findings if found.kind == "coarse_product"]


def built(x, eigh=jd.linalg.eigh):
    a = x @ x.T
    other = x.T @ x
    v = eigh(a)[1][:, :2]
    return read(v @ v.T) + 0 * other.sum()


def in_a_loop(x):
    def body(_, x):
        a = x @ x.T
        v = jnp.linalg.eigh(a)[1][:, :2]
        return None, read(v @ v.T)

    return lax.scan(body, None, x[None])[1][0]


def beside_a_healthy_one(x):
    a = x @ x.T
    b = x.T @ x + jnp.diag(jnp.float32([0, 10, 20, 30]))
    v = jd.linalg.eigh(a)[1][:, :2]
    return read(v @ v.T) + 0 * jnp.linalg.eigvalsh(b)[0]


def test_the_line_of_the_product_and_the_size_of_the_error():
    loss = functools.partial(built, eigh=jnp.linalg.eigh)
    found = findings(loss)
    assert [f.source for f in found] == ["a = x @ x.T"] * is_coarse()
    for f in found:
        true = true_gradient(span)
        plain = np.asarray(jax.jit(jax.grad(loss))(np.float32(X)))
        error = np.linalg.norm(plain - true) / np.linalg.norm(true)
        stated = int(re.search(r"(\d+)% off", f.message)[1])
        np.testing.assert_allclose(stated, 100 * error, atol=1)
        assert 'precision="highest"' in f.hint and "jaxdiff.safe" in f.hint


@pytest.mark.heavy
def test_the_line_of_the_product_that_makes_our_op_refuse():
    found = findings(built)
    assert [f.source for f in found] == ["a = x @ x.T"] * is_coarse()
    assert all("jax_default_matmul_precision" in f.hint for f in found)


@slow
@pytest.mark.parametrize("loss", [in_a_loop, beside_a_healthy_one])
def test_other_programs(loss):
    assert [f.source for f in findings(loss)] == ["a = x @ x.T"] * is_coarse()


@slow
def test_a_product_after_a_near_tie_that_was_passed_in():
    def loss(a):
        return read(with_vjp(jd.linalg.eigh(a)[1][:, :2]))

    found = findings(loss, X @ X.T + 1e-4 * np.diag([0, 1, 2, 3]))
    assert [f.operation for f in found] == ["dot_general"] * is_coarse()


@slow
def test_a_hidden_tie_whose_vector_has_no_gradient():
    found = findings(lambda x: jnp.linalg.eigh(gram(x))[1][0, 0] ** 2)
    assert ["not finite" in f.message for f in found] == [True] * is_coarse()


def at_its_minimum(x):
    v = jnp.linalg.eigh(gram(x))[1][:, 3:]
    top = np.linalg.eigh(X @ X.T)[1][:, 3:]
    return jnp.sum((gram(v) - np.float32(top @ top.T)) ** 2)


@pytest.mark.parametrize(
    ("loss", "x"),
    [
        (functools.partial(built, eigh=jnp.linalg.eigh), WEIGHTS),
        pytest.param(lambda x: jnp.sum(jnp.linalg.eigvalsh(gram(x)) ** 2), X, marks=slow),
        pytest.param(lambda x: read(jd.linalg.polar(gram(x) @ x)[0]), X, marks=slow),
        pytest.param(at_its_minimum, X, marks=slow),
        pytest.param(jd.safe(built), X, marks=slow),
    ],
)
def test_a_healthy_program(loss, x):
    assert not findings(loss, x)
