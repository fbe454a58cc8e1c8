"""Zero times infinity, where the function is smooth."""

from math import inf

import optax
from jax.scipy import stats

from .case import cases
from .twins import jnp, lax, nn, special

at = cases("Zero times infinity")


@at([[0.2, -0.4, 0.1], [0.5, 0.3, -1.0]], moves=[[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]])
def hidden_markov_forward(emissions, moves):
    def step(alpha, emission):
        return nn.logsumexp(alpha[:, None] + jnp.log(moves), axis=0) + emission, None

    return nn.logsumexp(lax.scan(step, jnp.array([0.0, -inf, -inf]), emissions)[0])


@at([0.3, -0.2, 0.6])
def alignment_lattice(scores):
    alpha = jnp.array([0.0, -inf, -inf])
    for _ in range(2):
        alpha = jnp.logaddexp(alpha, jnp.append(jnp.array([-inf]), alpha[:-1])) + scores
    return jnp.logaddexp(alpha[1], alpha[2])


@at([0.5, -0.3, 1.0], 0.8, mask=[0.0, -inf, 0.0])
def masked_attention_with_a_temperature(scores, temperature, mask):
    return nn.softmax((scores + mask) / temperature) @ jnp.array([1.0, 5.0, -2.0])


@at(1.2, 0.5)
def partition_function_with_a_hard_wall(beta, gap):
    return jnp.log(jnp.sum(jnp.exp(-beta * (jnp.array([0.0, 1.0, inf]) + gap))))


@at(0.3, 1.4, cuts=[-inf, -0.5, 1.0, inf])
def ordered_probit(mean, scale, cuts):
    cdf = special.ndtr((cuts - mean) / scale)
    return jnp.log(cdf[1:] - cdf[:-1]) @ jnp.array([2.0, 1.0, 3.0])


@at(
    0.4,
    1.5,
    exact=lambda m, s: (
        -(((1 - m) / s) ** 2) / 2 - jnp.log(jnp.sqrt(2 * jnp.pi) * s * special.ndtr(m / s))
    ),
)
def normal_truncated_on_one_side(loc, scale):
    return stats.truncnorm.logpdf(1.0, -loc / scale, (inf - loc) / scale, loc, scale)


@at(1.5, 2.0, lower=[0.5, 1.0], upper=[2.0, inf])
def censored_weibull(shape, scale, lower, upper):
    return jnp.sum(
        jnp.log(jnp.exp(-((lower / scale) ** shape)) - jnp.exp(-((upper / scale) ** shape)))
    )


@at(0.5, 1.0, levels=[0.0, 1.0, 2000.0])
def fermi_dirac_occupation(mu, temperature, levels):
    return jnp.sum(1 / (jnp.exp((levels - mu) / temperature) + 1))


@at([-900.0, 0.5], 1.5)
def swish(x, beta):
    return jnp.sum(x / (1 + jnp.exp(-beta * x)))


@at(0.2, 1.0, x=[0.5, 1500.0])
def soliton_tail(centre, width, x):
    return jnp.sum(1 / jnp.cosh((x - centre) / width) ** 2)


@at([800.0, -0.5])
def complementary_log_log(eta):
    return jnp.sum(1 - jnp.exp(-jnp.exp(eta)))


@at(0.0, 1.5, side=(1, 0))
def arrhenius_at_absolute_zero(temperature, barrier):
    return jnp.exp(-barrier / temperature) + temperature


@at([50.0, -0.5], 0.5)
def saturated_focal_loss(logits, gamma):
    p = nn.sigmoid(logits)
    return -jnp.sum((1 - p) ** gamma * jnp.log(p))


@at([50.0, 0.3], exact=lambda z: jnp.sum(jnp.sqrt(nn.sigmoid(-z)) * nn.softplus(-z)))
def optax_focal_loss(logits):
    return jnp.sum(optax.sigmoid_focal_loss(logits, jnp.ones(2), gamma=0.5))


@at([0.0, 0.4, 0.6], 0.5, side=(1, 0, 0, 0))
def mixture_with_a_weight_of_zero(weights, x):
    return nn.logsumexp(jnp.log(weights) - (x - jnp.arange(3.0)) ** 2 / 2)


@at([0.5, -0.2, 1.0], [0.7, 0.5, 0.0])
def logsumexp_with_a_scale_of_zero(a, b):
    return nn.logsumexp(a, b=b)


@at(0.0, 1.5, side=(1, 0))
def zero_inflated_poisson(share, rate):
    return jnp.logaddexp(jnp.log(share), jnp.log1p(-share) - rate)


@at([0.0, 0.4, 0.6], counts=[0.0, 2.0, 3.0], side=(1, 0, 0))
def multinomial_with_an_empty_class(p, counts):
    return jnp.sum(special.xlogy(counts, p))


@at([0.0, 1.5], k=[0, 1], side=(1, 0), exact=lambda rate, k: jnp.log(rate[1]) - jnp.sum(rate))
def poisson_at_rate_zero(rate, k):
    return jnp.sum(stats.poisson.logpmf(k, rate))


@at([0.0, 1.0], k=[0, 1], side=(1, -1), exact=lambda p, k: jnp.log((1 - p[0]) * p[1]))
def bernoulli_at_certainty(p, k):
    return jnp.sum(stats.bernoulli.logpmf(k, p))


@at(0.0, 3.0, 0.8, side=(1, 0, 0))
def hill_response_at_no_dose(dose, n, half):
    return 1 / (1 + (half / dose) ** n) + dose


@at([0.0, 0.0, 0.0, 0.0])
def determinant_of_a_ring_laplacian(mass):
    ring = jnp.roll(jnp.eye(4), 1, 0)
    return jnp.linalg.det(jnp.diag(2 + mass) - ring - ring.T)


@at([0.0, 0.0, 1.0, 2.0])
def determinant_with_two_zero_modes(d):
    return jnp.linalg.det(jnp.diag(d) + d[0] * (1 - jnp.eye(4)))


@at([[0.6, 0.8], [0.0, 0.0]], mask=[1, 0])
def padded_tokens_with_an_integer_mask(h, mask):
    return jnp.sum(jnp.sqrt(jnp.sum(h**2, -1)) * mask) / jnp.sum(mask)


@at([0.0, 2.0], weights=[0.0, 1.5], side=(1, 0))
def weighted_root_with_a_float_mask(variance, weights):
    return weights @ jnp.sqrt(variance)
