"""Smooth functions of an angle, where it is zero."""

from jax.scipy.spatial.transform import Rotation

from .case import cases
from .norms import SPACE, norm
from .twins import jd, jnp, lax, narrow

at = cases("Norms and angles")
PROBE = [1.0, -2.0, 0.5]


def hat(w):
    return jnp.cross(jnp.eye(3), w)


def turned(w, p):
    """`p` rotated by `w`, which must not be zero."""
    angle = norm(w)
    axis = w / angle
    along = axis * (axis @ p)
    return along + (p - along) * jnp.cos(angle) + jnp.cross(axis, p) * jnp.sin(angle)


def rotation_vector(q):
    """Of a quaternion whose scalar comes last and whose vector is not zero."""
    return 2 * jnp.arctan(norm(q[:3]) / q[3]) * q[:3] / norm(q[:3])


@at(SPACE, p=PROBE)
def rodrigues(w, p):
    angle, k = norm(w), hat(w)
    matrix = jnp.eye(3) + jnp.sin(angle) / angle * k + (1 - jnp.cos(angle)) / angle**2 * k @ k
    return (jnp.where(angle < narrow(1e-8), jnp.eye(3), matrix) @ p)[0]


@at(SPACE, p=PROBE)
def rodrigues_by_axis_and_angle(w, p):
    angle, k = jd.norm(w), hat(jd.normalize(w))
    return (p + jnp.sin(angle) * k @ p + (1 - jnp.cos(angle)) * k @ k @ p)[1]


@at(SPACE, PROBE)
def rigid_motion_exponential(w, v):
    still = w @ w == 0
    angle = jnp.sqrt(jnp.where(still, 1.0, w @ w))
    b = jnp.where(still, 1 / 2, (1 - jnp.cos(angle)) / angle**2)
    c = jnp.where(still, 1 / 6, (angle - jnp.sin(angle)) / angle**3)
    return (v + b * jnp.cross(w, v) + c * jnp.cross(w, jnp.cross(w, v)))[2]


@at(SPACE, p=PROBE)
def inverse_left_jacobian(w, p):
    def general(w):
        angle, k = norm(w), hat(w)
        c = 1 / angle**2 - (1 + jnp.cos(angle)) / (2 * angle * jnp.sin(angle))
        return p - k @ p / 2 + c * k @ k @ p

    return lax.cond(jnp.any(w != 0), general, lambda w: p, w)[0]


@at(SPACE, 0.8)
def quaternion_exponential(omega, dt):
    speed = norm(omega)
    axis = omega / (speed + (speed == 0))
    q = jnp.append(axis * jnp.sin(speed * dt / 2), jnp.cos(speed * dt / 2))
    return q @ jnp.array([0.5, -0.5, 0.1, 0.7])


@at([0.0, 0.0, 0.0, 1.0], p=PROBE)
def quaternion_logarithm(q, p):
    still = jnp.allclose(q[:3], 0.0)
    sine = norm(jnp.where(still, 1.0, q[:3]))
    return jnp.where(still, 0.0, 2 * jnp.arctan2(sine, q[3]) * q[:3] / sine) @ p


@at(SPACE, 1.2)
def qubit_propagator(b, t):
    size = norm(b)
    n = b / jnp.where(size > 0, size, 1.0)
    up = jnp.cos(size * t) - 1j * jnp.sin(size * t) * n[2]
    down = -1j * jnp.sin(size * t) * (n[0] + 1j * n[1])
    return jnp.abs(0.6 * up + 0.8j * down) ** 2


@at([0.0, 0.0], p=PROBE)
def sphere_exponential(v, p):
    r = norm(v)
    return jnp.append(jnp.sinc(r / jnp.pi) * v, jnp.cos(r)) @ p


@at([0.0, 0.0, 2.0])
def squared_geodesic_distance(x):
    return jnp.arccos(jnp.clip(x[2] / norm(x), -1, 1)) ** 2


@at([1.0, 2.0], [2.0, 4.0])
def straight_bond_bending(a, b):
    return jd.angle_between(a, b) ** 2


@at([0.0, 1.0, 0.0], [0.0, 2.0, 0.0])
def squared_angle_by_cross_product(a, b):
    return jnp.arctan2(norm(jnp.cross(a, b)), a @ b) ** 2


@at(0.5, 1.0)
def squared_haversine_distance(lat, lon):
    h = jnp.sin((lat - 0.5) / 2) ** 2 + jnp.cos(lat) * jnp.cos(0.5) * jnp.sin((lon - 1) / 2) ** 2
    return (2 * jnp.arcsin(jnp.sqrt(h))) ** 2


@at(0.0, 0.0)
def squared_angle_from_a_trace(yaw, pitch):
    trace = jnp.cos(yaw) + jnp.cos(pitch) + jnp.cos(yaw) * jnp.cos(pitch)
    return jnp.arccos((trace - 1) / 2) ** 2


@at([1.0, 0.0, 0.0], 0.3, p=PROBE)
def slerp(end, t, p):
    start, end = jnp.array([1.0, 0.0, 0.0]), end / norm(end)
    angle = jnp.arccos(start @ end)
    arc = (jnp.sin((1 - t) * angle) * start + jnp.sin(t * angle) * end) / jnp.sin(angle)
    return jnp.where(angle == 0, start, arc) @ p


@at(SPACE, p=PROBE, exact=lambda w, p: turned(w, p)[0])
def rotation_from_rotvec(w, p):
    return Rotation.from_rotvec(w).apply(p)[0]


@at([SPACE, [0.5, -1.0, 0.25]], p=PROBE, exact=lambda w, p: turned(w[0], p) @ turned(w[1], p))
def rotation_batch(w, p):
    first, second = Rotation.from_rotvec(w).as_matrix() @ p
    return first @ second


@at([0.0, 0.0, 0.0, 1.0], p=PROBE, exact=lambda q, p: rotation_vector(q) @ p)
def rotation_as_rotvec(q, p):
    return Rotation.from_quat(q).as_rotvec() @ p


@at(SPACE, exact=lambda w: w @ w)
def rotation_squared_magnitude(w):
    return Rotation.from_rotvec(w).magnitude() ** 2
