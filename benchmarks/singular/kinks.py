"""Kinks that cancel."""

import optax
from jax.scipy import stats

from .case import cases
from .twins import jnp, nn, special

at = cases("Kinks that cancel")


@at([0.0, 1.5, 0.0], y=[1.0, 0.0, 0.25])
def cross_entropy_with_logits(z, y):
    return jnp.mean(jnp.maximum(z, 0) - z * y + jnp.log1p(jnp.exp(-jnp.abs(z))))


@at([0.0, 0.0], 0.0, x=[[1.5, 0.5], [-0.5, 1.0]], y=[1.0, 0.0])
def logistic_regression_from_zero(w, b, x, y):
    z = x @ w + b
    return jnp.sum(nn.relu(z) - z * y + jnp.log(1 + jnp.exp(-jnp.abs(z))))


@at(0.0, 2.0)
def log_sigmoid(x, beta):
    return (jnp.minimum(beta * x, 0) - jnp.log1p(jnp.exp(-jnp.abs(beta * x)))) / beta


@at(0.5, 0.5)
def log_add_exp(a, b):
    return jnp.maximum(a, b) + jnp.log1p(jnp.exp(jnp.minimum(a, b) - jnp.maximum(a, b)))


@at(0.0)
def log_cosh(x):
    return jnp.abs(x) + jnp.log1p(jnp.exp(-2 * jnp.abs(x))) - jnp.log(2.0)


@at(0.0)
def tanh_without_overflow(x):
    e = jnp.exp(-2 * jnp.abs(x))
    return jnp.sign(x) * (1 - e) / (1 + e)


@at(0.0, order=1)
def symlog(x):
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


@at(0.0, order=1)
def elu(x):
    return nn.relu(x) + jnp.minimum(jnp.expm1(x), 0)


@at(0.0, 1.5, 1.5, order=1)
def upwind_flux(u, left, right):
    return nn.relu(u) * left - nn.relu(-u) * right


@at([1.0, 1.0, -0.5])
def log_sum_exp_shifted_by_a_tied_maximum(x):
    return jnp.max(x) + jnp.log(jnp.sum(jnp.exp(x - jnp.max(x))))


@at([0.5, 0.5], exact=lambda x: jnp.sum((x - 0.5) ** 2) / 2)
def huber_loss_at_the_target(x):
    return jnp.sum(optax.huber_loss(x, jnp.full(2, 0.5)))


@at(0.0, 1.2)
def bessel_i0(x, scale):
    return special.i0(scale * x)


@at(0.5, 1.5, exact=lambda loc, s: -2 * jnp.log(2 * jnp.cosh((0.5 - loc) / s / 2)) - jnp.log(s))
def logistic_density_at_its_mode(loc, scale):
    return stats.logistic.logpdf(0.5, loc, scale)
