"""What large calls of the ops ask of a GPU, read from their lowering for CUDA."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxdiff as jd
from jaxdiff import linalg

OPS = {
    **{name: getattr(linalg, name) for name in ("eigh", "svd", "qr", "polar")},
    **{
        name: functools.partial(getattr(linalg, name), k=2)
        for name in ("truncated_eigh", "dominant_subspace", "truncated_svd", "low_rank")
    },
    "matrix_function": functools.partial(linalg.matrix_function, fun=jnp.sqrt),
    "align": lambda a: linalg.align(a, jnp.cos(a)),
    "cdist": lambda a: jd.cdist(a, jnp.cos(a)),
    "norms": lambda a: [jd.normalize(a, p, axis=1) for p in (2, jnp.inf)],
    "moments": lambda a: [op(a, a > 0, 1) for op in (jd.masked.mean, jd.masked.std)],
}
SQUARE, TALL, WIDE, SMALL = (7, 40, 40), (4096, 1000, 3), (4096, 3, 1000), (7, 5, 4)
CASES = [
    *((name, SQUARE) for name in ("eigh", "truncated_eigh", "dominant_subspace")),
    ("matrix_function", SQUARE),
    *((name, TALL) for name in ("qr", "polar", "truncated_svd", "align")),
    *((name, WIDE) for name in ("qr", "svd", "low_rank")),
    ("svd", SMALL),
    *((name, (1000, 1000)) for name in ("cdist", "norms", "moments")),
]
# XLA knows the length of a loop that counts up to a constant, and queues all its steps at once.
COUNTED = (
    r"cond \{\s+(%c\w*) = stablehlo.constant .*\s+\S+ = stablehlo.compare +LT, %iterArg\w*, \1,"
)
# JAX 0.10 spells the choice of a platform as a `case` among constants, and one with a single arm.
BRANCH = (
    r'\n( +)\S.*"stablehlo.(?:case|if)".*'
    r"(?!\n.*constant.*i32>\n +stablehlo.return %c)(?=\n(?:\1 .*\n)*\1\}, \{)"
)


def lowered(fun, shape):
    traced = jax.jit(fun).trace(jax.ShapeDtypeStruct(shape, "float32"))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@functools.cache
def with_derivatives(name, shape):
    def loss(a):
        return sum(jnp.sum(x**4) for x in jax.tree.leaves(OPS[name](a)))

    def run(a):
        if name == "cdist":  # Its second derivatives may hold all the differences.
            return jax.grad(loss)(a), jax.jvp(loss, (a,), (a,))
        gradient, pullback = jax.vjp(jax.grad(loss), a)
        return gradient, pullback(a), jax.jvp(jax.value_and_grad(loss), (a,), (a,))

    return lowered(run, shape)


def loops_on_data(text):
    return text.count("stablehlo.while") - len(re.findall(COUNTED, text))


def branches_on_data(text):
    return len(re.findall(BRANCH, text))


def test_every_decomposition_is_covered():
    assert {name for name, _ in CASES} >= set(linalg.__all__)


def test_the_counts_see_what_waits():
    def waits(a):
        a = jax.lax.fori_loop(0, 3, lambda _, a: a + jnp.diagonal(a).sum(), a)
        a = jax.lax.while_loop(lambda a: a.sum() < 3, jnp.exp, a)
        return jax.lax.cond(a.sum() > 0, jnp.sin, jnp.cos, a)

    text = lowered(waits, (2, 2))
    assert (loops_on_data(text), branches_on_data(text)) == (1, 1)


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
class TestLowering:
    @pytest.mark.heavy
    def test_products_have_full_precision(self, name, shape):
        products = re.findall(r"stablehlo\.dot.*", with_derivatives(name, shape))
        assert products or name not in linalg.__all__
        assert not [line for line in products if "[HIGHEST, HIGHEST]" not in line]

    def test_nothing_waits_for_the_host(self, name, shape):
        text = with_derivatives(name, shape)
        assert (loops_on_data(text), branches_on_data(text)) == (0, 0)

    def test_buffers_are_in_proportion_to_the_input(self, name, shape):
        shapes = set(re.findall(r"tensor<([\dx]+)x[a-z]", with_derivatives(name, shape)))
        assert max(math.prod(map(int, x.split("x"))) for x in shapes) <= 4 * math.prod(shape)


def test_the_parameters_of_a_matrix_function_need_no_branch_or_coarse_product():
    def loss(a):
        return linalg.matrix_function(jnp.eye(3, dtype=a.dtype), lambda w: a * w).sum()

    text = lowered(jax.grad(loss), ())
    assert (loops_on_data(text), branches_on_data(text)) == (0, 0)
    assert text.count("stablehlo.dot") == text.count("[HIGHEST, HIGHEST]")


def test_a_tall_qr_of_many_columns_branches_once():
    assert loops_on_data(lowered(linalg.qr, (7, 100, 32))) == 0
    assert loops_on_data(lowered(linalg.qr, (7, 100, 33))) == 1


@pytest.mark.parametrize("shape", [(32, 32), (33, 3), (3, 33), (100, 100)], ids=str)
def test_only_small_matrices_get_jacobis_svd(shape):
    assert ("gesvdj" in lowered(linalg.svd, shape)) == (max(shape) <= 32)
