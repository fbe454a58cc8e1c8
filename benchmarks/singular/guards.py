"""Removable singularities behind a guard."""

from jax.scipy import special as library
from mpmath import mp

from .case import cases
from .twins import jd, jnp, lax, narrow, special

at = cases("Guards")


@at(0.0, 1.5, 0.5)
def scharfetter_gummel_flux(drop, left, right):
    def bernoulli(x):
        return jnp.where(x != 0, x / jnp.expm1(x), 1.0)

    return bernoulli(-drop) * left - bernoulli(drop) * right


@at(2.5, 0.0)
def box_cox(y, lam):
    return jnp.where(lam == 0, jnp.log(y), (y**lam - 1) / lam)


@at(0.7, 0.0)
def inverse_box_cox(z, lam):
    return jnp.where(lam == 0, jnp.exp(z), jnp.exp(jnp.log1p(lam * z) / lam))


@at(2.0, y=[1.5, -0.8, -2.0])
def yeo_johnson(lam, y):
    size = jnp.abs(y)
    up = jnp.where(jnp.isclose(lam, 0), jnp.log1p(size), ((1 + size) ** lam - 1) / lam)
    down = jnp.where(
        jnp.isclose(lam, 2), jnp.log1p(size), ((1 + size) ** (2 - lam) - 1) / (2 - lam)
    )
    return jnp.sum(jnp.where(y >= 0, up, -down) ** 2)


@at(1.5, 1.5)
def logarithmic_mean(a, b):
    return jnp.where(a == b, a, (a - b) / (jnp.log(a) - jnp.log(b)))


@at(5.0, 3.0, 1.0, 3.0)
def log_mean_temperature_difference(hot_in, hot_out, cold_in, cold_out):
    first, second = hot_in - cold_out, hot_out - cold_in
    return jnp.where(jnp.isclose(first, second), first, (first - second) / jnp.log(first / second))


@at(2.0, 2.0)
def identric_mean(a, b):
    gap = jnp.where(a == b, 1.0, a - b)
    return jnp.where(a == b, b, jnp.exp((a * jnp.log(a) - b * jnp.log(b)) / gap - 1))


@at(0.0)
def langevin(x):
    return jnp.where(x == 0, 0.0, 1 / jnp.tanh(x) - 1 / x)


@at(0.0, 1.5)
def brillouin(x, spin):
    a, b = (2 * spin + 1) / (2 * spin), 1 / (2 * spin)
    small = jnp.abs(x) < narrow(1e-10)
    x = jnp.where(small, 1.0, x)
    return jnp.where(small, 0.0, a / jnp.tanh(a * x) - b / jnp.tanh(b * x))


@at(0.0, 1.3, side=(1, 0))
def planck_spectrum(frequency, temperature):
    return jnp.where(frequency > 0, frequency**3 / jnp.expm1(frequency / temperature), 0.0)


@at(0.0)
def einstein_heat_capacity(x):
    return jnp.nan_to_num(x**2 * jnp.exp(x) / (jnp.exp(x) - 1) ** 2, nan=1.0)


@at(-5.5, 1.0)
def hodgkin_huxley_rate(v, slope):
    u = v + 5.5
    return jnp.where(jnp.abs(u) < narrow(1e-7), slope, u / (1 - jnp.exp(-u / slope)))


@at(0.0, 1.4, 0.5)
def goldman_hodgkin_katz_current(v, inside, outside):
    flux = v * (inside - outside * jnp.exp(-v)) / (1 - jnp.exp(-v))
    return jnp.where(v == 0, inside - outside, flux)


@at(1.8, 1.0)
def isoelastic_utility(c, aversion):
    return lax.cond(
        aversion == 1, lambda: jnp.log(c), lambda: (c ** (1 - aversion) - 1) / (1 - aversion)
    )


@at(2.0, 1.2, 0.0)
def ces_production(capital, labour, rho):
    general = (0.25 * capital**rho + 0.75 * labour**rho) ** (1 / rho)
    return jnp.where(rho == 0, capital**0.25 * labour**0.75, general)


@at([1.0, 2.0, 4.0], 0.0)
def power_mean(x, p):
    q = jnp.where(p == 0, 1.0, p)
    return jnp.where(p == 0, jnp.exp(jnp.mean(jnp.log(x))), jnp.mean(x**q) ** (1 / q))


@at(1.0, p=[0.5, 0.375, 0.125])
def tsallis_entropy(q, p):
    return jnp.where(q == 1, -jnp.sum(p * jnp.log(p)), (1 - jnp.sum(p**q)) / (q - 1))


@at(1.0, 0.25)
def renyi_entropy(alpha, share):
    p = jnp.stack([share, 1 - share])
    return lax.cond(
        jnp.isclose(alpha, 1.0),
        lambda p: -jnp.sum(p * jnp.log(p)),
        lambda p: jnp.log(jnp.sum(p**alpha)) / (1 - alpha),
        p,
    )


@at(0.0, 0.2, 1.5, x=[0.9, -0.3])
def extreme_value_likelihood(shape, loc, scale, x):
    z = (x - loc) / scale
    t = jnp.where(shape == 0, jnp.exp(-z), (1 + shape * z) ** (-1 / shape))
    return jnp.sum((shape + 1) * jnp.log(t) - t - jnp.log(scale))


@at(0.0, 1.2)
def generalised_pareto_density(shape, scale):
    z = 0.8 / scale
    tail = jnp.where(jnp.abs(shape) > narrow(1e-12), (1 + 1 / shape) * jnp.log1p(shape * z), z)
    return -jnp.log(scale) - tail


@at(0.0, 4.0)
def annuity(rate, years):
    return jnp.where(rate == 0, years, (1 - (1 + rate) ** -years) / rate)


@at(1.0, side=-1)
def discounted_horizon(gamma):
    return jnp.where(gamma < 1, (1 - gamma**5) / (1 - gamma), 5.0)


@at(0.0, 0.8, 1.5)
def ornstein_uhlenbeck_variance(kappa, sigma, t):
    return sigma**2 * jnp.where(kappa == 0, t, -jnp.expm1(-2 * kappa * t) / (2 * kappa))


@at([0.0, 1.0, 3.0], 1.5, side=(1, 0, 0, 0))
def nelson_siegel_curve(maturity, tau):
    x = jnp.maximum(maturity / tau, narrow(1e-30))
    loading = -jnp.expm1(-x) / x
    return jnp.sum(0.5 * loading + 2 * (loading - jnp.exp(-x)))


@at(0.75, 0.75, t=[0.5, 2.0])
def bateman_concentration(ka, ke, t):
    general = ka / (ka - ke) * (jnp.exp(-ke * t) - jnp.exp(-ka * t))
    return jnp.sum(jnp.where(ka == ke, ka * t * jnp.exp(-ka * t), general))


@at(0.0)
def array_factor(phase):
    below = jnp.sin(phase / 2)
    return jnp.where(below == 0, 1.0, jnp.sin(5 * phase / 2) / (5 * below))


@at(0.0, 2.0)
def single_slit(angle, width):
    beta = width * jnp.sin(angle)
    return jnp.nan_to_num(jnp.sin(beta) / beta, nan=1.0) ** 2


@at(1.0, 0.8)
def sinc_interpolation(t, bandwidth):
    return jnp.sinc(bandwidth * (t - jnp.arange(3.0))) @ jnp.array([0.5, 2.0, -1.0])


@at([0.0, -1.0, 0.0], 0.9)
def zero_order_hold(a, dt):
    return jnp.where(a == 0, dt, jnp.expm1(a * dt) / a) @ jnp.array([1.0, 0.5, -2.0])


@at(0.0)
def exponential_integrator_phi2(z):
    w = jnp.where(z == 0, 1.0, z)
    return jnp.where(z == 0, 0.5, (jnp.exp(w) - 1 - w) / w**2)


@at(0.0)
def exprel_with_a_short_series(x):
    return jnp.where(jnp.abs(x) < narrow(1e-8), 1 + x / 2, jnp.expm1(x) / x)


@at(1.2, 0.0, 0.4)
def unicycle_step(speed, turn, heading):
    arc = speed / turn * (jnp.sin(heading + turn) - jnp.sin(heading))
    return jnp.where(jnp.abs(turn) > narrow(1e-9), arc, speed * jnp.cos(heading))


@at(0.0)
def stumpff(z):
    ellipse = (1 - jnp.cos(jnp.sqrt(z))) / z
    hyperbola = (jnp.cosh(jnp.sqrt(-z)) - 1) / -z
    return jnp.where(z > 0, ellipse, jnp.where(z < 0, hyperbola, 0.5))


@at(0.0, side=1)
def boys_function(t):
    return jnp.where(t > 0, jnp.sqrt(jnp.pi / (4 * t)) * special.erf(jnp.sqrt(t)), 1.0)


@at(0.0, 2.0, side=(1, 0))
def navarro_frenk_white_potential(r, scale):
    r = jnp.clip(r, narrow(1e-20), None)
    return -jnp.log1p(r / scale) / r


@at(0.0, 0.25)
def kimura_fixation(s, p):
    return jnp.select([s == 0, s != 0], [p, jnp.expm1(-4 * s * p) / jnp.expm1(-4 * s)])


@at(0.0, 0.3, 0.6)
def frank_copula(theta, u, v):
    ratio = jnp.expm1(-theta * u) * jnp.expm1(-theta * v) / jnp.expm1(-theta)
    return jnp.where(theta == 0, u * v, -jnp.log1p(ratio) / theta)


@at(0.5)
def continuous_bernoulli_normaliser(p):
    return jnp.log(jnp.where(p == 0.5, 2.0, 2 * jnp.arctanh(1 - 2 * p) / (1 - 2 * p)))


@at(1.5, 1.0, side=(0, -1))
def counterflow_effectiveness(units, ratio):
    e = jnp.exp(-units * (1 - ratio))
    return jnp.where(ratio < 1, (1 - e) / (1 - ratio * e), units / (1 + units))


@at(1.3, 0.0)
def barron_loss(x, alpha):
    b = jnp.abs(alpha - 2)
    general = b / alpha * ((x**2 / b + 1) ** (alpha / 2) - 1)
    return jnp.where(alpha == 0, jnp.log1p(x**2 / 2), general)


@at(0.0, 1.5)
def arc_deflection(curvature, length):
    return (1 - jnp.cos(curvature * length)) / jnp.where(curvature == 0, 1.0, curvature)


@at(0.0, 1.5)
def detuned_transition_amplitude(detuning, t):
    return jnp.sin(detuning * t / 2) ** 2 / (detuning + (detuning == 0))


@at(0.0, 0.7)
def absorbed_fraction(depth, albedo):
    return jd.divide(-jnp.expm1(-albedo * depth), albedo * depth, fill=1.0)


@at(0.0, 1.5)
def uniform_characteristic_function(t, width):
    z = 1j * t * width
    phi = jnp.where(t == 0, 1.0, (jnp.exp(z) - 1) / z)
    return jnp.real(phi) + 2 * jnp.imag(phi)


@at(0.0)
def bessel_ratio(x):
    return jnp.where(x == 0, 1.0, 2 * special.i1(x) / x)


@at(0.0, exact=mp.si)
def sine_integral(x):
    return library.sici(x)[0]


# The last two guard a real pole and a real infinite slope, at entries that never move.


@at([0.0, 1.0, 2.5], exact=lambda x: sum(1 / abs(x[i] - x[i - 1]) for i in range(3)))
def coulomb_pair_sum(x):
    r = jnp.abs(x[:, None] - x)
    return jnp.sum(jnp.where(r > 0, 1 / r, 0.0)) / 2


@at([0.5, 1.0, 2.0], allowed=[1.0, 0.0, 1.0])
def masked_entropy(weights, allowed):
    p = weights * allowed / (weights @ allowed)
    return -jnp.sum(jnp.where(p > 0, p * jnp.log(p), 0.0))
