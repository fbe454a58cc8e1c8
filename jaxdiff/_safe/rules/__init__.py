"""The table from primitive to rule. A primitive that is not in it behaves as in plain JAX."""

from jaxdiff._safe.program import Step
from jaxdiff._safe.rules import axes, control, entrywise, movement, products
from jaxdiff._safe.rules.base import Rule
from jaxdiff._safe.rules.custom import Custom
from jaxdiff._safe.rules.movement import Choice, Linear, axis_of
from jaxdiff._safe.rules.scan import Scan

_LINEAR_ENTRYWISE = """
    add add_any sub neg complex real imag conj convert_element_type reduce_precision copy name
    stop_gradient reshard sharding_constraint layout_constraint stage
"""
_NONLINEAR_ENTRYWISE = """
    abs sign floor ceil round rem nextafter square integer_pow pow sqrt rsqrt cbrt one_minus_square
    fma fmuladd polynomial exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    sinpi cospi tanpi asinpi acospi atanpi atan2pi
    erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac igamma_grad_a random_gamma_grad
    bessel_i0e bessel_i1e regularized_incomplete_beta
    eq ne lt le gt ge eq_to le_to lt_to is_finite and or xor not
    shift_left shift_right_arithmetic shift_right_logical
"""
_ENTRYWISE: dict[str, Rule] = {
    _LINEAR_ENTRYWISE: entrywise.Entrywise(linear=True),
    _NONLINEAR_ENTRYWISE: entrywise.Entrywise(),
    "mul div": entrywise.Product(),
    "select_n": entrywise.Select(),
    "max min clamp": entrywise.Extremum(),
    "jaxdiff_reroute": entrywise.Reroute(),
}
_GROUPS: dict[str, Rule] = {
    **_ENTRYWISE,
    "optimization_barrier device_put": entrywise.Identities(),
    "pvary": entrywise.Replicate(),
    "psum_invariant": entrywise.SumOverDevices(),
    "broadcast_in_dim": axes.Broadcast(),
    "reshape squeeze transpose": axes.Reshape(),
    "reduce_sum": axes.Reduce(linear=True),
    "reduce_prod reduce_and reduce_or argmax argmin": axes.Reduce(),
    "reduce_max reduce_min": axes.ReduceExtremum(),
    "slice": movement.Slice(),
    "stack unstack": movement.Stack(),
    "concatenate split": Linear(axis_of, covers=True),
    "rev": Linear(lambda step: step.params["dimensions"], covers=True),
    "pad": Linear(movement.padded),
    "tile": Linear(movement.resized, covers=True, copies=True),
    "dynamic_slice dynamic_update_slice": Linear(movement.resized),
    "scatter scatter-add scatter-sub": Linear(),
    "scatter-mul": movement.ScatterProduct(),
    "gather reduce_window_sum": Linear(copies=True),
    "cumsum": Linear(axis_of, covers=True, copies=True),
    "cumprod cumlogsumexp": movement.Cumulative(),
    "sort top_k cummax cummin": Choice(axis_of),
    "scatter-max scatter-min reduce_window_max reduce_window_min": Choice(),
    "dot_general": products.Dot(),
    "conv_general_dilated": products.Convolution(),
    "triangular_solve": products.TriangularSolve(),
    "cholesky lu qr eig eigh svd tridiagonal_solve": axes.Blocks(axes.trailing(2)),
    "lu_pivots_to_permutation": axes.Blocks(axes.trailing(1)),
    "fft": axes.Blocks(lambda step: axes.trailing(len(step.params["fft_lengths"]))(step)),
    "custom_jvp_call custom_vjp_call jaxdiff_call custom_linear_solve": Custom(
        " ".join(_ENTRYWISE).split()
    ),
    "cond remat2": control.Branches(),
    "scan": Scan(),
    "shard_map": control.ShardMap(),
    "while": control.Nested(),
}
RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}

_UNKNOWN = Rule()


def rule_for(step: Step) -> Rule:
    return RULES.get(step.name, _UNKNOWN)
