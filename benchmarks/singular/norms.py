"""Smooth functions of a norm, at the zero vector."""

import optax

from .case import cases
from .twins import jd, jnp, narrow, special

at = cases("Norms and angles")
PLANE, SPACE = [0.0, 0.0], [0.0, 0.0, 0.0]
TWO_COINCIDE = [[0.5, 1.0], [0.5, 1.0], [-0.5, 0.25]]


def norm(x, **options):
    return jnp.linalg.norm(x, **options)


def matern(r):
    return (1 + jnp.sqrt(5.0) * r + 5 / 3 * r**2) * jnp.exp(-jnp.sqrt(5.0) * r)


@at([0.5, -1.0], [0.5, -1.0], 1.3)
def matern_3_2(x, y, length):
    s = jnp.sqrt(3.0) * norm(x - y) / length
    return (1 + s) * jnp.exp(-s)


@at(PLANE, [0.8, 1.5])
def matern_5_2_with_a_length_for_each_axis(d, lengths):
    return matern(jnp.sqrt(jnp.sum((d / lengths) ** 2)))


@at(SPACE)
def matern_5_2_with_a_floor(d):
    return matern(jnp.sqrt(jnp.maximum(jnp.sum(d**2), narrow(1e-36))))


@at(0.75, 0.75, 1.2)
def matern_7_2_in_time(s, t, length):
    a = jnp.sqrt(7.0) * jnp.abs(s - t) / length
    return (1 + a + 2 * a**2 / 5 + a**3 / 15) * jnp.exp(-a)


@at(TWO_COINCIDE, 1.1, y=[0.3, 0.5, -1.0])
def gaussian_process_evidence(x, length, y):
    k = matern(norm(x[:, None] - x, axis=-1) / length) + 0.5 * jnp.eye(3)
    return -(y @ jnp.linalg.inv(k) @ y + jnp.log(jnp.linalg.det(k))) / 2


@at([[0.5, 1.0], [2.0, 0.0]], 0.9, x=TWO_COINCIDE)
def inducing_points_on_the_data(z, length, x):
    return jnp.sum(matern(jd.cdist(z, x) / length) @ jnp.array([1.0, -0.5, 2.0]))


@at([0.5, 1.0], x=TWO_COINCIDE)
def radial_basis_network(centre, x):
    return jnp.sum(jnp.exp(-(norm(x - centre, axis=1) ** 2) / 2))


@at(PLANE, 0.9, 1.5)
def rational_quadratic_kernel(d, length, alpha):
    r = jd.norm(d) / length
    return (1 + r * r / (2 * alpha)) ** -alpha


@at(PLANE, 2.5, 1.2)
def periodic_kernel(d, period, length):
    return jnp.exp(-2 * jnp.sin(jnp.pi * norm(d) / period) ** 2 / length**2)


@at(SPACE, 2.0)
def wendland_kernel(d, support):
    q = norm(d) / support
    return jnp.maximum(1 - q, 0) ** 4 * (4 * q + 1)


@at(TWO_COINCIDE, 0.9)
def smoothed_particle_density(x, h):
    q = jd.cdist(x, x) / h
    return jnp.sum(jnp.where(q < 1, 1 - 1.5 * q**2 + 0.75 * q**3, jnp.maximum(2 - q, 0) ** 3 / 4))


@at(PLANE, 0.8)
def multiquadric(d, c):
    return jnp.hypot(jnp.hypot(d[0], d[1]), c)


@at(PLANE, 3.0)
def polyharmonic_spline(d, exponent):
    return norm(d) ** exponent


@at(PLANE, order=1)
def thin_plate_spline(d):
    r = norm(d)
    return jnp.where(r > 0, r**2 * jnp.log(r), 0.0)


@at(SPACE, 2.0)
def spherical_wave(x, k):
    return jnp.sinc(k * norm(x) / jnp.pi)


@at(PLANE, 1.5)
def deep_water_wave(k, t):
    return jnp.cos(t * jnp.sqrt(norm(k) * jnp.tanh(2 * norm(k))))


@at(TWO_COINCIDE, 1.7)
def debye_scattering(x, q):
    qr = q * jd.cdist(x, x)
    return jnp.sum(jd.divide(jnp.sin(qr), qr, fill=1.0))


@at(SPACE)
def sphere_form_factor(q):
    x = norm(q)
    return jnp.where(x > 0, 3 * (jnp.sin(x) - x * jnp.cos(x)) / x**3, 1.0)


@at(SPACE, 1.2)
def gaussian_charge_potential(x, alpha):
    r = jnp.sqrt(x @ x)
    return jnp.where(r == 0, 2 * alpha / jnp.sqrt(jnp.pi), special.erf(alpha * r) / r)


@at(SPACE, 1.1)
def slater_overlap(d, zeta):
    rho = zeta * jd.norm(d)
    return jnp.exp(-rho) * (1 + rho + rho**2 / 3)


@at(SPACE, 1.5)
def finitely_extensible_spring(d, limit):
    return -(limit**2) / 2 * jnp.log(1 - (norm(d) / limit) ** 2)


@at(PLANE, 0.6)
def regularised_coulomb_friction(v, mu):
    return (-mu * jnp.tanh(3 * jd.norm(v)) * jd.normalize(v)) @ jnp.array([1.0, 2.0])


@at(SPACE, order=1)
def drag_with_a_quadratic_term(v):
    return (-0.3 * v - 0.8 * norm(v) * v)[1]


@at(SPACE, 1.4)
def paramagnet(field, beta):
    h = norm(field)
    length = 1 / jnp.tanh(beta * h) - 1 / (beta * h)
    return jnp.where(h > 0, length * field / h, 0.0) @ jnp.array([1.0, -1.0, 0.5])


@at(SPACE)
def von_mises_fisher_normaliser(theta):
    kappa = jnp.maximum(norm(theta), narrow(1e-12))
    return jnp.log(jnp.sinh(kappa) / kappa)


@at(PLANE)
def von_mises_normaliser(theta):
    return jnp.log(special.i0(norm(theta)))


@at(PLANE, 0.7)
def lamb_oseen_vortex(x, core):
    r = norm(x)
    safe_r = jnp.where(r == 0, 1.0, r)
    return -jnp.expm1(-((r / core) ** 2)) / safe_r * x[0] / safe_r


@at([PLANE, [0.6, -0.8]], order=1)
def capsule_squash(s):
    r = jd.norm(s, axis=-1, keepdims=True)
    return jnp.sum((r**2 / (1 + r**2) * jd.normalize(s, axis=-1) - 0.5) ** 2)


@at([PLANE, [0.3, 0.9], PLANE], 0.8)
def poincare_exponential(v, curvature):
    r = jnp.sqrt(curvature) * jnp.maximum(norm(v, axis=-1, keepdims=True), narrow(1e-15))
    return jnp.sum((jnp.tanh(r) * v / r - jnp.array([0.2, -0.4])) ** 2)


@at(PLANE)
def poincare_logarithm(y):
    r = jd.norm(y)
    return jnp.exp(jd.divide(jnp.arctanh(r) * y, r) @ jnp.array([1.0, 0.5]))


@at([0.25, 0.0], [0.25, 0.0])
def poincare_squared_distance(x, y):
    return jnp.arccosh(1 + 2 * jnp.sum((x - y) ** 2) / ((1 - x @ x) * (1 - y @ y))) ** 2


@at(PLANE, 0.2)
def fisheye_projection(x, k):
    r = norm(x)
    theta = jnp.arctan(r)
    return jnp.where(r > narrow(1e-8), theta * (1 + k * theta**2) / r, 1.0) * (x[0] + 2 * x[1])


@at(0.0, 0.0, 1.5)
def rabi_oscillation(drive, detuning, t):
    omega = jnp.hypot(drive, detuning)
    return jnp.nan_to_num((drive / omega * jnp.sin(omega * t / 2)) ** 2)


@at(PLANE, 0.7)
def ginzburg_landau_potential(psi, a):
    size = jnp.abs(psi[0] + 1j * psi[1])
    return -a * size**2 + size**4 / 2


@at(PLANE)
def saturating_amplifier(x):
    z = x[0] + 1j * x[1]
    out = jnp.where(z == 0, 0.0, jnp.tanh(jnp.abs(z)) * z / jnp.abs(z))
    return jnp.abs(out - (0.5 + 1j)) ** 2


@at([1.0, 1.0, 1.0], exact=lambda x: jnp.sum((x - jnp.mean(x)) ** 2) / 3)
def squared_standard_deviation(x):
    return jnp.std(x) ** 2


@at(PLANE, exact=lambda d: d @ d / 2)
def huber_loss_of_a_distance(d):
    return optax.huber_loss(norm(d), delta=2.0)


@at(SPACE, exact=lambda d: jnp.log(jnp.cosh(norm(d))))
def log_cosh_of_a_distance(d):
    return optax.log_cosh(norm(d))
