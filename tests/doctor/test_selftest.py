"""The self-test notices small faults, and forgives the rounding of healthy accelerators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff._doctor.diagnosis import CHECKS
from jaxdiff._doctor.selftest import run_check


@pytest.mark.parametrize("check", CHECKS)
def test_one_wrong_entry_fails(check, monkeypatch):
    def damage(x):
        x = np.array(x)
        x.flat[-1] += max(1, np.abs(x).max() // 20)
        return x

    device_get = jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: jax.tree.map(damage, device_get(tree)))
    assert ": 1 of " in run_check(check, jax.devices()[0])


@pytest.mark.parametrize(
    ("damage", "fault"),
    [(lambda x: x * np.nan, "entry 0 is nan"), (lambda x: x[1:], "got shape (4098, 17)")],
)
def test_nonsense_fails(damage, fault, monkeypatch):
    monkeypatch.setattr(jax, "device_get", lambda x: damage(np.asarray(x)))
    assert fault in run_check("gather", jax.devices()[0])


@pytest.mark.parametrize(
    ("mantissa_bits", "passes"), [(10, True), (7, True), (3, False)], ids=["tf32", "bf16", "fp8"]
)
def test_products_of_rounded_operands(mantissa_bits, passes, monkeypatch):
    def product(a, b):
        a, b = (jax.lax.reduce_precision(x, 8, mantissa_bits) for x in (a, b))
        return jax.lax.dot(a, b, precision="highest")

    matmul = jax.custom_vjp(product)
    matmul.defvjp(
        lambda a, b: (product(a, b), (a, b)),
        lambda saved, g: (product(g, saved[1].T), product(saved[0].T, g)),
    )
    monkeypatch.setattr(jnp, "matmul", matmul)
    assert (run_check("gradient", jax.devices()[0]) is None) == passes
