"""Smooth functions of a matrix, through a decomposition whose values tie."""

import numpy as np

from .case import cases
from .twins import jd, jnp, nn

at = cases("Ties")
PROBE = [[1.0, -2.0, 0.5], [0.3, 0.7, 1.5], [-1.0, 0.4, 2.0]]
SPACE = [0.0, 0.0, 0.0]


def qubit(b):
    """b · σ, whose eigenvalues tie where b is zero."""
    return jnp.array([[b[2], b[0] - 1j * b[1]], [b[0] + 1j * b[1], -b[2]]])


def triangle(x):
    """The Laplacian of three nodes. With equal weights, only rounding splits its top two values."""
    weights = jnp.array([[0.0, x[0], x[1]], [x[0], 0.0, x[2]], [x[1], x[2], 0.0]])
    return jnp.diag(weights.sum(1)) - weights


@at([[2.0, 0.0], [0.0, 2.0]])
def log_determinant(a):
    return jnp.sum(jnp.log(jnp.linalg.eigvalsh(a)))


@at(SPACE)
def von_neumann_entropy(bloch):
    p = jnp.linalg.eigvalsh((jnp.eye(2) + qubit(bloch)) / 2)
    return -jnp.sum(p * jnp.log(p))


@at([0.7, 0.7, 0.7], 1.2)
def free_energy_of_a_ring(hopping, beta):
    return -nn.logsumexp(-beta * jd.linalg.eigh(triangle(hopping))[0]) / beta


@at(np.eye(2), 2.5)
def ogden_energy(f, alpha):
    return jnp.sum(jnp.linalg.eigvalsh(f.T @ f) ** (alpha / 2) - 1) / alpha


@at([np.eye(2), [[1.5, 0.25], [0.0, 0.75]]])
def hencky_energy_of_a_batch(f):
    return jnp.sum(jnp.log(jnp.linalg.svd(f, compute_uv=False)) ** 2)


@at([[0.6, -0.8], [0.8, 0.6]])
def as_rigid_as_possible_energy(f):
    return jnp.sum((jd.linalg.svd(f)[1] - 1) ** 2)


@at(SPACE)
def complex_nuclear_norm(b):
    return jnp.sum(jnp.linalg.svd((1 + 0.5j) * jnp.eye(2) + qubit(b), compute_uv=False))


@at([1.0, 0.0, 0.0])
def channel_capacity_at_rank_one(gains):
    s = jnp.linalg.svd(jnp.diag(gains) @ jnp.array(PROBE), compute_uv=False)
    return jnp.sum(jnp.log1p(s**2))


@at(np.diag([1.0, 1.0, 4.0]), probe=PROBE, vectors=True)
def matrix_square_root(a, probe):
    w, v = jnp.linalg.eigh(a)
    return jnp.sum(probe * (v @ jnp.diag(jnp.sqrt(w)) @ v.T))


@at([np.eye(2), [[2.0, 0.5], [0.5, 1.0]]], vectors=True)
def log_euclidean_distance(a):
    w, v = jd.linalg.eigh(a)
    logs = jnp.einsum("bij,bj,bkj->bik", v, jnp.log(w), v)
    return jnp.sum((logs[0] - logs[1]) ** 2)


@at([[1.0, 1.0], [1.0, -1.0]], vectors=True)
def whitening(x):
    w, v = jnp.linalg.eigh(x.T @ x / 2)
    return jnp.sum(jnp.tanh(x @ (v / jnp.sqrt(w)) @ v.T))


@at([0.7, 0.7, 0.7], 0.6, vectors=True)
def heat_kernel(weights, t):
    w, v = jnp.linalg.eigh(triangle(weights))
    return jnp.sum(v[0] * jnp.exp(-t * w) * v[1])


@at([0.7, 0.7, 0.7], vectors=True)
def projector_on_a_degenerate_shell(hopping):
    shell = jnp.linalg.eigh(triangle(hopping) + jnp.diag(hopping))[1][:, 1:]
    return (shell @ shell.T)[0, 1]


@at(SPACE, 1.3, vectors=True)
def time_evolution(b, t):
    w, v = jnp.linalg.eigh(0.5 * jnp.eye(2) + qubit(b))
    u = (v * jnp.exp(-1j * w * t)) @ v.conj().T
    return jnp.real(u[0, 1]) + jnp.imag(u[0, 0])


@at(np.eye(3), probe=PROBE, vectors=True)
def nearest_rotation(a, probe):
    u, _, vh = jnp.linalg.svd(a)
    return jnp.sum(probe * (u @ vh))


@at([[2.0, 0.0], [0.0, 2.0], [0.0, 0.0]], 0.5, y=[1.0, -0.5, 2.0], vectors=True)
def ridge_regression(x, penalty, y):
    u, s, vh = jnp.linalg.svd(x, full_matrices=False)
    return (vh.T @ (s / (s**2 + penalty) * (u.T @ y)))[0]


@at(SPACE, vectors=True)
def complex_singular_value_shrinkage(b):
    u, s, vh = jd.linalg.svd((1 + 0.5j) * jnp.eye(2) + qubit(b))
    shrunk = (u * jnp.tanh(s)) @ vh
    return jnp.real(shrunk[0, 1]) + jnp.imag(shrunk[1, 1])
