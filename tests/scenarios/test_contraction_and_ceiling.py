"""A tensor contraction under a max-abs ceiling, whose result has a tied maximum and zeros."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdiff as jd


def contract(a, b, c):
    return jnp.einsum("abc,db,cde->ea", b, a, c)


def tensors(dtype):
    return np.array([[1, 0], [0, 0]], dtype), np.ones((2, 2, 2), dtype), np.ones((2, 2, 2), dtype)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    ("loss", "value", "slope"),
    [
        (jd.max_abs, 2, 2),
        (lambda d: jd.max_abs(jd.normalize(d, jnp.inf)), 1, 0),
        (lambda d: d.sum().real, 8, 8),
    ],
    ids=["max_abs", "normalized", "sum"],
)
@pytest.mark.heavy
def test_values_and_gradients(loss, value, slope, dtype, device):
    step = jd.jit(jax.value_and_grad(lambda *args: loss(contract(*args))), device=device)
    result, gradient = step(*jd.to_device(tensors(dtype), device))
    assert result == value
    assert gradient.devices() == {device}
    assert_array_equal(gradient, np.full((2, 2), slope, dtype), strict=True)


def test_a_numpy_tensor_is_rejected_by_path_or_by_line(device):
    host_b = tensors("float32")[1]
    a, b, c = jd.to_device(tensors("float32"), device)
    step = jd.jit(contract, device=device)
    step(a, b, c)
    with pytest.raises(jd.PlacementError) as caught:
        step(a, host_b, c)
    assert caught.value.report.findings[0].path == "b"
    with pytest.raises(jd.PlacementError) as caught:
        jd.jit(jax.grad(lambda a: jd.max_abs(contract(a, host_b, c))), device=device)(a)
    finding = caught.value.report.findings[0]
    assert (finding.file, finding.line) == (__file__, line_of(contract, "einsum"))


@pytest.mark.parametrize("custom_vjp", [jd.custom_vjp, jax.custom_vjp], ids=["jaxdiff", "jax"])
@pytest.mark.parametrize(
    "build",
    [lambda f, d: jd.jit(jax.grad(f), device=d), lambda f, d: jax.grad(jd.jit(f, device=d))],
    ids=["in", "out"],
)
def test_a_numpy_array_in_the_backward_rule_is_rejected_by_line(custom_vjp, build, device):
    a, b, c = jd.to_device(tensors("float32"), device)

    def backward(_, g):
        return (g * np.ones((2, 2), np.float32),)

    total = custom_vjp(lambda d: d.sum())
    total.defvjp(lambda d: (total(d), None), lambda _, g: backward(_, g))
    with pytest.raises(jd.PlacementError) as caught:
        build(lambda a: total(contract(a, b, c)), device)(a)
    finding = caught.value.report.findings[0]
    assert (finding.file, finding.line) == (__file__, line_of(backward, "np.ones"))


def test_a_donated_buffer_that_is_used_again_is_named(device):
    a, b, c = jd.to_device(tensors("float32"), device)
    step = jd.jit(
        lambda a, b, c: jd.normalize(contract(a, b, c), jnp.inf), device=device, donate_argnums=0
    )
    assert_array_equal(step(a, b, c), np.ones((2, 2)))
    with pytest.raises(jd.PlacementError) as caught:
        step(a, b, c)
    finding = caught.value.report.findings[0]
    assert (finding.kind, finding.path) == ("deleted_buffer", "a")
