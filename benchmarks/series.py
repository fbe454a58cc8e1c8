"""What `safe`'s limits cost, against series that are written by hand."""

import jax
import jax.numpy as jnp
from safe import costs, normal
from timing import machine


def matern(by_hand):
    def loss(points, weights):
        squares = 5 * jnp.sum((points[:, None] - points[None]) ** 2, -1)
        r = jnp.sqrt(jnp.where(squares == 0, 1, squares) if by_hand else squares)
        kernel = (1 + r + r**2 / 3) * jnp.exp(-r)
        if by_hand:
            kernel = jnp.where(squares == 0, 1 - squares / 6 + squares**2 / 24, kernel)
        return weights @ kernel @ weights

    return loss


def by_series(w):
    squares = jnp.sum(w * w, -1, keepdims=True)
    still = squares == 0
    angle = jnp.sqrt(jnp.where(still, 1, squares))
    a = jnp.where(still, 1 - squares / 6, jnp.sin(angle) / angle)
    return w, a, jnp.where(still, 0.5 - squares / 24, (1 - jnp.cos(angle)) / angle**2)


def by_ratios(w):
    angle = jnp.linalg.norm(w, axis=-1, keepdims=True)
    a = jnp.where(angle > 0, jnp.sin(angle) / angle, 1)
    return w, a, jnp.where(angle > 0, (1 - jnp.cos(angle)) / angle**2, 0.5)


def by_axis(w):
    angle = jnp.linalg.norm(w, axis=-1, keepdims=True)
    return jnp.where(angle > 0, w / angle, 0), jnp.sin(angle), 1 - jnp.cos(angle)


def by_axis_and_series(w):
    squares = jnp.sum(w * w, -1, keepdims=True)
    still = squares == 0
    angle = jnp.sqrt(jnp.where(still, 1, squares))
    a = jnp.where(still, 1 - squares / 6, jnp.sin(angle))
    return w / angle, a, jnp.where(still, 0.5 - squares / 24, 1 - jnp.cos(angle))


def rotations(terms):
    def loss(w, points):
        w, a, b = terms(w)
        turn = jnp.cross(w, points)
        return jnp.sum((points + a * turn + b * jnp.cross(w, turn) - points[::-1]) ** 2)

    return loss


def pairs():
    return normal(10_000, 3).at[::10].set(0), normal(10_000, 3)


def recurrence(by_hand):
    def loss(w, drives):
        def step(h, x):
            x = x * w[0]
            root = jnp.sqrt(jnp.where(x > 0, x, 1) if by_hand else x)
            h = jnp.tanh(h @ w + jnp.where(x > 0, root, 0))
            return h, jnp.sum(h * h)

        return jax.lax.scan(step, jnp.zeros((32, 64)), drives)[1].mean()

    return loss


CASES = {
    "Matérn-5/2, 1,000 points": (
        matern(False),
        matern(True),
        lambda: (normal(1000, 3), normal(1000)),
    ),
    "10,000 rotations, by guarded ratios": (rotations(by_ratios), rotations(by_series), pairs),
    "The same, by a guarded axis": (rotations(by_axis), rotations(by_axis_and_series), pairs),
    "A guarded root within `tanh`, in a `scan`": (
        recurrence(False),
        recurrence(True),
        lambda: (normal(64, 64) / 64, normal(200, 32, 1)),
    ),
}

if __name__ == "__main__":
    print(machine())
    costs(CASES)
