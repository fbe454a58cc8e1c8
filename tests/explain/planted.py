"""Programs with one planted fault each, on the line marked `# fault`, among harmless decoys."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdiff as jd

nan, inf = np.nan, np.inf


class Case(NamedTuple):
    fun: Any
    args: tuple
    kind: str
    fields: dict

    @property
    def line(self):
        lines, start = inspect.getsourcelines(self.fun)
        (offset,) = [i for i, text in enumerate(lines) if text.rstrip().endswith("# fault")]
        return start + offset


CASES = {}


def planted(kind, *args, **fields):
    def register(fun):
        arrays = tuple(np.array(x) if isinstance(x, list) else x for x in args)
        CASES[fun.__name__] = Case(fun, arrays, kind, fields)
        return fun

    return register


def decoy(x):
    """Zero, made from a NaN and an infinity that come first and reach nothing."""
    x = lax.stop_gradient(x.real.sum())
    return jnp.where(x != x, 0, jnp.where(x > -inf, 0, jnp.log(-1 - x * x) + 1 / (x - x)))


def f32(*values):
    return np.array(values, np.float32)


@planted("discarded_branch", [4.0, -1, 9], operation="sqrt", index=(1,), operands=(-1,))
def branch_not_taken(x):
    x = x + decoy(x)
    root = jnp.sqrt(x)  # fault
    return jnp.where(x < 2, 3 * x, root).sum()


@planted("discarded_branch", [4.0, 0, 9], operation="log", index=(1,), operands=(0,))
def entropy(p):
    logs = jnp.log(p + decoy(p))  # fault
    return jnp.where(p > 0, p * logs, 0).sum()


@planted("discarded_branch", [[0.0, 0], [3, 4]], operation="sqrt", phase="backward")
def pair_diagonal(p):
    r = jnp.linalg.norm(p[:, None] - p[None] + decoy(p), axis=-1)  # fault
    return jnp.where(jnp.eye(2, dtype=bool), 0, r).sum()


@planted("discarded_branch", [0.6, 1.5, 0.1], operation="acos", index=(1,), operands=(1,))
def clip_before_arccos(x):
    cosine = jnp.clip(x + decoy(x), -1, 1)
    return jnp.arccos(cosine).sum()  # fault


@planted("discarded_branch", [1.0, 1], [[1, 2], [nan, 5]], path="x", leaves=("w",))
def nan_row_in_a_product(w, x):
    y = x @ (w + decoy(w))  # fault
    return jnp.where(jnp.isnan(x).any(1), 0, y).sum()


@planted("discarded_branch", 1.0, [0.0, 9, 4], operation="pow", index=(0,), phase="backward")
def dropped_by_indexing(s, d):
    roots = (s * d + decoy(d)) ** 0.5  # fault
    return roots[1]


@planted("discarded_branch", [1.0, 800, 2], operation="exp", operands=(800,))
def overflow_in_a_discarded_branch(x):
    big = jnp.exp(x + decoy(x))  # fault
    return jnp.where(x > 20, x, jnp.log1p(big)).sum()


@planted("norm_at_zero", [0.0, 0, 0], operation="sqrt", phase="backward", operands=(0,))
def norm(x):
    return jnp.linalg.norm(x + decoy(x))  # fault


@planted("norm_at_zero", [7.0, 7, 7], phase="backward")
def std(x):
    return jnp.std(x + decoy(x))  # fault


@planted("norm_at_zero", [0.0, 0, 0], operation="div", phase="forward", operands=(0, 0))
def unit_vector(x):
    size = jnp.sqrt(jnp.sum(x**2)) + decoy(x)
    return (x / size).sum()  # fault


@planted("norm_at_zero", [0j, 0, 0], operation="sqrt")
def complex_norm(z):
    return jnp.sqrt(jnp.vdot(z, z).real + decoy(z))  # fault


@planted("singular_point", [4.0, 0, 9], index=(1,), operands=(0,), phase="backward")
def square_of_root(x):
    root = jnp.sqrt(x + decoy(x))  # fault
    return (root**2).sum()


@planted("singular_point", [1.0, 0, 2], operation="atan2", operands=(0, 0))
def angle_of_origin(x):
    return jnp.arctan2(x, 2 * x + decoy(x)).sum()  # fault


@planted("division_by_zero", [1.0, 2, 3], index=(1,), operands=(2, 0), phase="forward")
def division(x):
    gap = x - 2 + decoy(x)
    return jnp.sin(x / gap).sum()  # fault


@planted("division_by_zero", [1 + 1j, 2j, 3], index=(1,))
def complex_pole(z):
    response = z / (z - 2j)  # fault
    return jnp.abs(response).sum() + decoy(z)


@planted("overflow", [1.0, 800, 2], operation="exp", index=(1,), operands=(800,))
def softmax_by_hand(x):
    e = jnp.exp(x + decoy(x))  # fault
    p = e / e.sum()
    return -jnp.log(p[0])


@planted("overflow", [1.0, -800, 2], operation="exp")
def sigmoid_by_hand(x):
    e = jnp.exp(-x + decoy(x))  # fault
    return (1 / (1 + e)).sum()


@planted("overflow", f32(1, 300, 2), operation="integer_pow", operands=(300,))
def half_precision(x):
    half = (x + decoy(x)).astype(jnp.float16)
    squares = half**2  # fault
    return (squares - squares.mean()).sum()


@planted("overflow", 0.0, phase="backward")
def exploding_gradient(x):
    def step(h, _):
        return jnp.tanh(h * 1e10), None  # fault

    return lax.scan(step, jnp.asarray(x) + decoy(jnp.asarray(x)), length=40)[0]


@planted("underflow", [1.0, -800, 2], operation="log", index=(1,))
def log_of_softmax(x):
    p = jax.nn.softmax(x + decoy(x))
    return jnp.log(p).sum()  # fault


@planted("underflow", [1.0, 50, 2], operation="log", index=(1,))
def cross_entropy_by_hand(x):
    p = jax.nn.sigmoid(x + decoy(x))
    return jnp.log(1 - p).sum()  # fault


@planted("domain_error", [1.0, 2, -3], operation="log", index=(2,), operands=(-3,))
def log_of_negative(x):
    y = jnp.log(x + decoy(x))  # fault
    return jnp.cumsum(jnp.pad(y, 1)[::-1])[jnp.array([0, 3])].sum()


@planted("empty_mask", [1.0, 2, 3], [False] * 3, operands=(0, 0))
def mean_of_nothing(x, mask):
    total = jnp.where(mask, x + decoy(x), 0).sum()
    return total / mask.sum().astype(x.dtype)  # fault


@planted("empty_mask", [[0.0, 1], [1, 2]], [[True, False], [False, False]], index=(1, 0))
def softmax_of_nothing(x, mask):
    scores = jnp.where(mask, x + decoy(x), -inf)
    return jax.nn.softmax(scores)[:, 0].sum()  # fault


@planted("empty_mask", [1.0, 2, 3], [False] * 3)
def max_of_nothing(x, mask):
    return jnp.max(x + decoy(x), where=mask, initial=-inf)  # fault


@planted("tied_eigenvalues", np.diag([2.0, 2, 5]), operation="eigh", operands=(2, 2))
def tied_eigenvalues(a):
    _, v = jnp.linalg.eigh(a + decoy(a))  # fault
    return (v**3).sum()


@planted("tied_eigenvalues", np.diag([2.0, 2, 5]), operation="svd", phase="backward")
def tied_singular_values(a):
    u, _, vh = jnp.linalg.svd(a + decoy(a), full_matrices=False)  # fault
    return (u @ vh)[0, 1]


@planted("tied_eigenvalues", np.diag([2.0, 2 + 4e-16, 5]), phase="backward")
def refused_at_a_tie(a):
    _, v = jd.linalg.eigh(a + decoy(a))  # fault
    return v[0, 0] * v[1, 0]


@planted("singular_matrix", np.ones((3, 2)), phase="backward")
def refused_at_a_dependent_column(a):
    q, r = jd.linalg.qr(a + decoy(a))  # fault
    return (q @ r)[2, 1]


@planted("singular_matrix", np.diag([2.0, -2, 5]), operation="cholesky")
def indefinite(a):
    return jnp.linalg.cholesky(a + decoy(a)).sum()  # fault


@planted("singular_matrix", np.ones((3, 3)))
def singular_solve(a):
    return jnp.linalg.solve(a + decoy(a), jnp.arange(3.0)).sum()  # fault


@planted("out_of_range", [1.0, 2, 3], [0, 7], index=(1,))
def filled_index(x, ids):
    return jnp.take(x + decoy(x), ids).sum()  # fault


@planted("out_of_range", [1.0, 2, 3], [0, 7])
def masked_index(x, ids):
    return jd.masked.take(x + decoy(x), ids).sum()  # fault


@planted("nonfinite_input", [1.0, 2, 3], {"pad": f32(nan), "y": np.array([1, nan, 3])})
def bad_datum(x, batch):
    x = x + decoy(x) + jnp.nan_to_num(batch["pad"]).sum().astype(x.dtype)
    residual = x - batch["y"]  # fault
    return (residual**2).sum()


@planted("domain_error", 1.0, [3.0, 2, 1, -1, -2, 4], iteration=(3,), operands=(-1,))
def in_scan(w, xs):
    def step(carry, x):
        total, _ = carry
        term = jnp.log(w * x)  # fault
        return (total + term, jnp.sqrt(-x)), None

    return lax.scan(step, (decoy(xs), jnp.array(nan)), xs)[0][0]


@planted("discarded_branch", 1.0, [3.0, 0, 1, 2, 5, 4], iteration=(1,), phase="backward")
def backward_in_reversed_scan(w, xs):
    def step(h, x):
        h = 0.5 * h + jnp.sqrt(w * x)  # fault
        return h, h

    return lax.scan(step, decoy(xs), xs, reverse=True)[1].sum()


@planted("singular_point", 0.0, [3.0, 2, 1], operation="sqrt", operands=(0,))
def invariant_of_a_scan(w, xs):
    def step(total, x):
        root = jnp.sqrt(w)  # fault
        return total + root * x, None

    return lax.scan(step, decoy(xs), xs)[0]


@planted("discarded_branch", [1.0, 2, 3], [1.0, 0, 1], index=(1,))
def data_that_looks_like_a_mask(w, x):
    return jnp.sqrt(w * x).sum() + decoy(x)  # fault


@planted("overflow", 1.5, iteration=(10,), operation="mul")
def overflow_long_before_the_nan(x):
    def step(i, h):
        h = h * h  # fault
        return jnp.where(i == 30, h - h, h)

    return lax.fori_loop(0, 50, step, jnp.asarray(x))


@planted("domain_error", 1.0, [[1.0, 2, 3], [4, 5, -6]], iteration=(1, 2))
def nested_scans(w, rows):
    def inner(total, x):
        return total + jnp.log(w * x), None  # fault

    return lax.scan(lambda t, row: lax.scan(inner, t, row), decoy(rows), rows)[0]


@planted("division_by_zero", 1.0, 5.0, iteration=(5,), operands=(1, 0))
def in_while_loop(w, start):
    def step(state):
        n, total = state
        return n - 1, total + 1 / n  # fault

    return w * lax.while_loop(lambda s: s[0] > -3, step, (start, 0.0))[1]


@planted("domain_error", 1.0, [9.0, 1, 7], iteration=(2,), index=(1,))
def in_mapped_while_loop(w, starts):
    def step(state):
        n, i, total = state
        return n - 1, i + 1, total + jnp.sqrt(n)  # fault

    def run(start):
        return lax.while_loop(lambda s: s[1] < 2.5 + start / 4, step, (start, 0.0, 0.0))[2]

    return w * jax.vmap(run)(starts).sum()


@planted("domain_error", [1.0, 2, -3], index=(2,))
def in_cond(x):
    def skipped(x):
        return jnp.log(-x).sum()

    def taken(x):
        return jnp.log(x).sum()  # fault

    return lax.cond(x[0] > 0, taken, skipped, x + decoy(x))


@planted("discarded_branch", [4.0, -1, 9], index=(1,))
def in_mapped_cond(x):
    def root(x):
        return jnp.sqrt(x)  # fault

    return jax.vmap(lambda y: jnp.where(y > 0, lax.cond(y < 5, root, jnp.sin, y), 0))(x).sum()


@planted("norm_at_zero", [[1.0, 2], [0, 0]], index=(1,), phase="backward")
def in_checkpoint_jit_and_vmap(x):
    @jax.jit
    def length(row):
        return jnp.sqrt(row @ row)  # fault

    layer = jax.checkpoint(jax.vmap(length))
    return layer(x + 1).sum() + layer(x + decoy(x)).sum()


@planted("custom_rule", [1.0, 0, 2], phase="backward", index=(1,), operands=(0, 0))
def backward_rule(x):
    @jax.custom_vjp
    def size(x):
        return jnp.abs(x)

    def backward(x, g):
        return (g * x / jnp.abs(x),)  # fault

    size.defvjp(lambda x: (size(x), x), backward)
    return jax.jit(size)(x + decoy(x)).sum()


@planted("custom_rule", [1.0, 0, 2], phase="backward", index=(1,))
def forward_mode_rule(x):
    @jax.custom_jvp
    def size(x):
        return jnp.abs(x)

    @size.defjvp
    def _(primals, tangents):
        slope = primals[0] / jnp.abs(primals[0])  # fault
        return size(*primals), slope * tangents[0]

    return size(x + decoy(x)).sum()


@planted("custom_rule", [1.0, 0, 2], phase="backward", iteration=(1,))
def jaxdiff_rule_in_scan(xs):
    @jd.custom_vjp
    def size(x):
        return jnp.abs(x)

    def backward(x, g):
        return (g * x / jnp.abs(x),)  # fault

    size.defvjp(lambda x: (size(x), x), backward)
    return lax.scan(lambda total, x: (total + size(x), None), decoy(xs), xs)[0]


@planted("domain_error", [1.0, -1, 2], phase="forward", index=(1,))
def function_with_a_sound_rule(x):
    @jax.custom_vjp
    def logarithm(x):
        return jnp.log(x)  # fault

    logarithm.defvjp(lambda x: (logarithm(x), x), lambda x, g: (g / x,))
    return logarithm(x + decoy(x)).sum()


@planted("norm_at_zero", 2.0, [0.0, 0, 0], operation="sqrt", phase="backward")
def force_matching(k, positions):
    def energy(p):
        r = jnp.sqrt(jnp.sum(p**2))  # fault
        return k * jnp.cos(r)

    return jnp.sum(jax.grad(energy)(positions + decoy(positions)) ** 2)


@planted("singular_point", [1.0, 0, 2], index=(1,), phase="backward")
def only_at_second_order(x):
    def energy(x):
        return jnp.sum(x**1.5)  # fault

    return jax.grad(energy)(x + decoy(x)).sum()


@planted("domain_error", [1.0, 2, -3], index=(2,))
def live_fault_under_safe(x):
    def inner(x):
        repaired = jnp.where(x > 0, jnp.sqrt(x), 0)
        return (repaired + jnp.log(x)).sum()  # fault

    return jd.safe(inner)(x)


@planted("domain_error", [1.0, 2, -3], index=(2,))
def through_convolution_and_pooling(x):
    y = jnp.log(x + decoy(x))  # fault
    y = jnp.convolve(jnp.concatenate([x, y]), jnp.ones(2))
    return jnp.sort(lax.reduce_window(y, 0.0, lax.add, (2,), (1,), "VALID"))[-1]


@planted("clamped_index", [1.0, 2, 3], [9, 0, 7], index=(2,), operands=(7,))
def clamped_gather(x, ids):
    picked = (x + decoy(x))[ids]  # fault
    return (picked * jnp.array([0.0, 1, 1])).sum()


@planted("clamped_index", [1.0, 2, 3], iteration=(4,), operands=(4,))
def clamped_in_a_loop(x):
    def step(i, total):
        entry = x[i]  # fault
        return total + jnp.where(i == 3, 0, entry)

    return lax.fori_loop(0, 6, step, decoy(x))


@planted("clamped_index", [1.0, 2, 3], [0, 3], index=(1,))
def clamped_under_vmap(x, ids):
    return jax.vmap(lambda i: x[i])(ids).sum() + decoy(x)  # fault


@planted("clamped_index", [1.0, 2, 3], np.int32(2), operands=(2,))
def clamped_update(x, start):
    return lax.dynamic_update_slice(x, x[:2] ** 2, (start,)).sum()  # fault


@planted("norm_overflow", f32(3e25, 4e25, 0))
def overflowing_norm(x):
    size = jnp.linalg.norm(x)  # fault
    return (x / size).sum()


@planted("near_tie", np.diag([2.0, 2 + 1e-12, 5]), operation="eigh")
def near_tie(a):
    _, v = jnp.linalg.eigh(a + decoy(a))  # fault
    return (v**3).sum()


@planted("split_cluster", np.diag([5.0, 2, 2, 1]), operation="truncated_eigh")
def split_eigenvalues(a):
    w, v = jd.linalg.truncated_eigh(a, 2)  # fault
    return ((v * w[None]) @ v.T).sum()


@planted("split_cluster", np.diag([5.0, 2, 2, 1]), operation="low_rank", operands=(2, 2))
def split_singular_values(a):
    return jd.linalg.low_rank(a, 2).sum()  # fault


@planted("point_patch", [1.0, 0, 2], index=(1,))
def patched_point(x):
    y = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1.0, jnp.expm1(y) / y).sum()  # fault


@planted("point_patch", f32(1, 2, 0), index=(2,))
def patched_below_a_threshold(x):
    small = jnp.abs(x) < 1e-8
    y = jnp.where(small, 1, x)
    return jnp.where(small, 1.0, jnp.log1p(y) / y).sum()  # fault


@planted("point_patch", 0.0)
def patched_by_cond(x):
    return lax.cond(x != 0, lambda x: jnp.expm1(x) / x, jnp.ones_like, x)  # fault
