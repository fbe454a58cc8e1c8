"""Makes the CPU compute as a recent NVIDIA GPU does, on the code that jaxdiff runs there.

`pytest --emulate-gpu` calls `emulate`. A script can too, before JAX starts a backend. It leaves out
cuSOLVER's methods and the order of a GPU's sums.
"""

import math
import os

import jax
import numpy as np
from jax import lax
from jax._src.interpreters import mlir


def emulate():
    # JAX 0.10 accepts this flag, and flushes all the same.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_ftz=false"
    _lower_on_cpu(lax.dot_general_p, _product)
    _lower_on_cpu(lax.conv_general_dilated_p, _convolution)
    _lower_on_cpu(lax.div_p, _quotient)
    choose = lax.platform_dependent

    def as_on_cuda(*args, cpu=None, **others):
        return choose(*args, cpu=others.get("cuda", others.get("default", cpu)), **others)

    lax.platform_dependent = as_on_cuda


def _lower_on_cpu(primitive, rule):
    exact = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]
    mlir.register_lowering(
        primitive, lambda *args, **params: rule(exact.rule, *args, **params), platform="cpu"
    )


def _product(exact, ctx, a, b, **params):
    """TF32: operands keep 10 bits. XLA does a product with a vector as a sum, in full precision."""
    contracted, batched = params["dimension_numbers"]
    kept = [
        math.prod(n for axis, n in enumerate(x.shape) if axis not in (*c, *d))
        for x, c, d in zip(ctx.avals_in, contracted, batched, strict=True)
    ]
    if contracted[0] and min(kept) > 1:
        a, b = _rounded(ctx, a, b, params["precision"])
    return exact(ctx, a, b, **params)


def _convolution(exact, ctx, a, b, **params):
    return exact(ctx, *_rounded(ctx, a, b, params["precision"]), **params)


def _rounded(ctx, a, b, precision):
    is_coarse = precision is None or (
        isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision
    )
    is_single = all(x.dtype in (np.float32, np.complex64) for x in ctx.avals_in)
    if not (is_coarse and is_single):
        return a, b
    rounding = mlir.lower_fun(lambda *both: tuple(map(_ten_bits, both)))
    return rounding(ctx.replace(avals_out=ctx.avals_in), a, b)


def _ten_bits(x):
    if x.dtype == np.complex64:
        return lax.complex(_ten_bits(x.real), _ten_bits(x.imag))
    return lax.reduce_precision(x, 8, 10)


def _quotient(exact, ctx, a, b):
    """A float32 quotient is a product with a rounded reciprocal, whose range is not limited."""
    if ctx.avals_out[0].dtype != np.float32:
        return exact(ctx, a, b)

    def approximate(a, b):
        a, b = (lax.convert_element_type(x, np.float64) for x in (a, b))
        return lax.convert_element_type(a * lax.reduce_precision(1 / b, 11, 23), np.float32)

    with jax.enable_x64(True):
        return mlir.lower_fun(approximate, multiple_results=False)(ctx, a, b)
