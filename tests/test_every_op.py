"""What holds for every public op: right derivatives, no move between devices, and CUDA lowering."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiff as jd
from tests.every_formula import FORMULAS
from tests.every_op import IDS, MASK, OPS, REDUCTIONS, X, with_derivatives
from tests.masked.oracles import jacobian

NOT_OPS = {
    *("custom_vjp", "jit", "check_placement", "to_device"),
    *("Finding", "PlacementError", "Report", "masked", "optimize", "testing"),
    *("safe", "explain", "watch", "plan", "Plan", "GradientError", "linalg"),
}


def in_double_precision(formula):
    """The leaves that `with_derivatives` should give, from a formula and its differences."""
    x = X.astype(float)
    ys = jax.tree.leaves(formula(x))
    slopes = [jacobian(lambda x, i=i: jax.tree.leaves(formula(x))[i], x) for i in range(len(ys))]
    gradient = sum(np.tensordot(np.cos(y), s, y.ndim) for y, s in zip(ys, slopes, strict=True))
    return [*ys, gradient, *(np.tensordot(s, np.cos(x), x.ndim) for s in slopes)]


def test_no_public_op_is_left_out():
    public = set(jd.__all__)
    for module in ("masked", "linalg"):
        public |= {f"{module}.{name}" for name in getattr(jd, module).__all__}
    assert public - NOT_OPS == set(OPS) == set(FORMULAS)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow
def test_derivatives_match_finite_differences(name):
    """Each op's own tests cover its second derivatives, against closed forms."""
    args = X.astype(float), jnp.asarray(MASK), jnp.asarray(IDS)
    jd.testing.check_grads(OPS[name], args, order=2 if name in ("norm", "masked.var") else 1)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow
def test_results_stay_on_the_device_and_match_double_precision(name, device):
    run = with_derivatives(OPS[name])
    results = jd.jit(run, device=device)(*jd.to_device((X, MASK, IDS), device))
    expected = in_double_precision(FORMULAS[name])
    for got, wanted in zip(jax.tree.leaves(results), expected, strict=True):
        assert got.devices() == {device}
        assert (got.shape, got.dtype) == (wanted.shape, X.dtype) and np.isfinite(got).all()
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, equal_nan=False)


def test_eager_calls_send_nothing_to_the_device():
    x, mask, ids = jd.to_device((X, MASK, IDS))
    row, column = mask[0], ids[:, None]
    with jax.transfer_guard("disallow"):
        results = [
            *(getattr(jd.masked, name)(x, mask, 1) for name in REDUCTIONS),
            jd.divide(x, x),
            jd.masked.take(x, ids),
            jd.masked.take_along_axis(x, column),
            jd.masked.compress(x, row, 1).values,
            jd.masked.segment_mean(x, ids, 2),
            jd.masked.segment_softmax(x, ids, 2),
            jd.masked.apply(jnp.sin, mask, x),
        ]
    assert all(np.isfinite(y).all() for y in results)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.heavy
def test_it_lowers_for_cuda_with_no_host_callback(name):
    export = jax.export.export(jax.jit(with_derivatives(OPS[name])), platforms=["cuda"])
    module = export(X, MASK, IDS).mlir_module()
    assert "func.func public @main" in module
    targets = re.findall(r"custom_call @([\w.]+)", module)
    assert not [target for target in targets if "callback" in target or "lapack" in target]
