"""Functions of a matrix of weights and a batch of rows, that keep each row to itself."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxdiff as jd

WIDTH = 3


@jax.custom_vjp
def dense(w, x):
    return x @ w


dense.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (r[1].T @ g, g @ r[0].T))


@jax.custom_jvp
def scaled_log(a, x):
    return a * jnp.log(x * x + 1)


scaled_log.defjvps(
    lambda t, _, a, x: t * jnp.log(x * x + 1), lambda t, _, a, x: t * a * 2 * x / (x * x + 1)
)


def by_its_jvp(fun):
    op = jax.custom_jvp(fun)
    op.defjvp(lambda xs, ts: jax.jvp(fun, xs, ts))
    return op


def by_its_vjp(fun, make=jax.custom_vjp, **options):
    op = make(fun)
    op.defvjp(lambda *xs: jax.vjp(fun, *xs), lambda pullback, g: pullback(g), **options)
    return op


def by_recomputing(fun, make=jax.custom_vjp, **options):
    op = make(fun)
    op.defvjp(lambda *xs: (op(*xs), xs), lambda xs, g: jax.vjp(fun, *xs)[1](g), **options)
    return op


def positive(w):
    return w @ w.T + jnp.eye(WIDTH)


def outer(w, x):
    """A positive definite matrix for each row."""
    return x[:, :, None] * x[:, None, :] + positive(w)[None]


def convolution(w, x):
    return lax.conv(x[:, None], w[:1, None], (1,), "SAME")[:, 0]


def recurrence(w, x):
    def step(h, column):
        h = jnp.tanh(h @ w + column[:, None])
        return h, h[:, 0]

    last, states = lax.scan(step, jnp.zeros_like(x), x.T)
    return last + states.T


def attention(w, x):
    scores = jnp.einsum("bi,bj,ij->bij", x, x, w)
    return jnp.einsum("bij,bj->bi", jax.nn.softmax(scores), x)


ENTRYWISE = {
    "product": lambda w, x: x * w[:1],
    "scalar": lambda w, x: jnp.sin(x * w[0, 0]),
    "quotient": lambda w, x: w[1:2] / (1 + x * x),
    "power": lambda w, x: (1 + x * x) ** w[:1],
    "where": lambda w, x: jnp.where(x > 0, jnp.tanh(x), w[:1] * x),
    "maximum": lambda w, x: jnp.maximum(x * w[0, 0], w[:1]),
    "clip": lambda w, x: jnp.clip(x * w[:1], -0.7, 0.9),
    "clamp": lambda w, x: lax.clamp(-x * x, x * w[:1], 0 * x + w[1, 1] ** 2),
    "complex": lambda w, x: jnp.abs(lax.complex(x, x * w[:1]) ** 2 + 1),
}
MOVEMENT = {
    "reshape": lambda w, x: (x.reshape(-1) ** 2 * w[0, 0]).reshape(x.shape),
    "transpose": lambda w, x: (w @ jnp.sin(x).T).T,
    "concatenate": lambda w, x: jnp.concatenate([x * w[:1], jnp.cos(x)], 1)[:, 1::2],
    "split rows": lambda w, x: jnp.add(*jnp.split(jnp.concatenate([x * x, x @ w]) ** 2, 2)),
    "stack": lambda w, x: jnp.stack([jnp.sin(c * w[0, 0]) for c in jnp.unstack(x * x, axis=1)], 1),
    "pad": lambda w, x: jnp.sin(jnp.pad(x * w[:1], 1, constant_values=w[0, 1]))[1:-1, 2:],
    "tile": lambda w, x: jnp.tile(x * w[:1], (2, 2))[len(x) :, 1:4],
    "flip": lambda w, x: jnp.sin((x * w[:1])[::-1, ::-1])[::-1],
    "roll": lambda w, x: jnp.roll(jnp.sin(jnp.roll(x * w[:1], 1, 0)), -1, 0),
    "gather": lambda w, x: (x * w[:1])[:, jnp.array([2, 2, 0])],
    "scatter": lambda w, x: (x * x).at[:, jnp.array([0, 0, 2])].add(x * w[:1]),
    "update": lambda w, x: lax.dynamic_update_slice(x * x, x[:, :1] * w[0, 0], (0, jnp.int64(1))),
    "sort": lambda w, x: jnp.sort(x * w[:1], 1),
    "top_k": lambda w, x: lax.top_k(jnp.concatenate([x * w[:1], x * x], 1), WIDTH)[0],
}
REDUCTIONS = {
    "layer norm": lambda w, x: jax.nn.standardize(x * w[:1]),
    "softmax": lambda w, x: jax.nn.softmax(x * w[:1]),
    "logsumexp": lambda w, x: x - jax.nn.logsumexp(x * w[:1], 1, keepdims=True),
    "max": lambda w, x: x * jnp.max(x * w[:1], 1, keepdims=True),
    "prod": lambda w, x: x * jnp.prod(x * w[:1], 1, keepdims=True),
    "norm": lambda w, x: x / jnp.linalg.norm(x * w[:1], axis=1, keepdims=True),
    "cumsum": lambda w, x: jnp.cumsum(x * w[:1], 1),
    "cumprod": lambda w, x: jnp.cumprod(x * w[:1], 1),
    "cummax": lambda w, x: lax.cummax(x * w[:1], 1),
    "pooling": lambda w, x: lax.reduce_window(x * w[:1], 0.0, lax.add, (1, 2), (1, 1), "SAME"),
    "fft": lambda w, x: jnp.fft.fft(x * w[:1]).real,
}
PRODUCTS = {
    "matmul": lambda w, x: x @ w,
    "attention": attention,
    "convolution": convolution,
    "triangular": lambda w, x: jax.scipy.linalg.solve_triangular(positive(w), x.T).T,
    "shared solve": lambda w, x: jnp.linalg.solve(positive(w), x.T).T,
    "batched solve": lambda w, x: jax.vmap(jnp.linalg.solve, (0, None))(outer(w, x), w[0]),
    "cholesky": lambda w, x: jnp.linalg.cholesky(outer(w, x))[:, -1],
    "eigvalsh": lambda w, x: jnp.linalg.eigvalsh(outer(w, x)),
    "qr": lambda w, x: jnp.linalg.qr(outer(w, x))[1][:, 0],
    "slogdet": lambda w, x: x * jnp.linalg.slogdet(outer(w, x))[1][:, None],
}
CONTROL = {
    "jit": jax.jit(lambda w, x: jnp.sin(x @ w)),
    "vmap": jax.vmap(lambda w, x: jnp.sin(w @ x), (None, 0)),
    "checkpoint": jax.checkpoint(lambda w, x: jnp.sin(x @ w)),
    "cond": lambda w, x: lax.cond(w[0, 0] > 0, lambda: jnp.sin(x @ w), lambda: x * w[:1]),
    "mapped cond": jax.vmap(
        lambda w, x: lax.cond(x[0] > 0, jnp.dot, lambda w, x: w[0] * x, w, x), (None, 0)
    ),
    "map": lambda w, x: lax.map(lambda row: jnp.sin(w @ row), x),
    "recurrence": recurrence,
    "fori_loop": lambda w, x: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ w), x),
}
RULES = {
    "relu": lambda w, x: jax.nn.relu(x @ w) + x,
    "softplus": lambda w, x: jax.nn.softplus(x * w[:1]),
    "logaddexp": lambda w, x: jnp.logaddexp(w[0, 0], x),
    "custom_jvp": lambda w, x: scaled_log(w[0, 0], x),
    "normalize": lambda w, x: jd.normalize(x * w[:1], axis=1),
    "clip_norm": lambda w, x: jd.clip_norm(x, w[0, 0] ** 2, axis=1),
    "masked.softmax": lambda w, x: jd.masked.softmax(x * w[:1], True),
    "masked.std": lambda w, x: x * jd.masked.std(x * w[:1], True, 1, keepdims=True),
    "optax": lambda w, x: x * optax.softmax_cross_entropy(x @ w, jax.nn.softmax(x))[:, None],
}
LAYERS = ENTRYWISE | MOVEMENT | REDUCTIONS | PRODUCTS | CONTROL | RULES


def repeated(layer):
    return lambda w, x: lax.scan(lambda h, _: (layer(w, h), None), x, length=2)[0]


def branch(layer):
    return lambda w, x: lax.cond(w[0, 0] < 9, layer, lambda w, x: jnp.log(-abs(x @ w)), w, x)


def through_ref(layer):
    def run(w, x):
        ref = jax.new_ref(x)
        ref[...] = layer(w, ref[...])
        return ref[...]

    return run


# Each makes a layer of a layer. All but `repeated` leave its value as it is.
WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": branch,
    "scan": repeated,
    "map": lambda layer: lambda w, x: lax.map(lambda row: layer(w, row[None])[0], x),
    "vmap": lambda layer: jax.vmap(lambda w, row: layer(w, row[None])[0], (None, 0)),
    "ref": through_ref,
    "custom_jvp": by_its_jvp,
    "custom_vjp": by_its_vjp,
    "recomputing custom_vjp": by_recomputing,
}
