"""What can be told of a step at trace time, from its primitive and its operands."""

import math
from typing import Any

import numpy as np

from jaxdiff._core.source import Author, author_of_file
from jaxdiff._core.walk import Scope
from jaxdiff._safe.program import Node, Step

RULE_CALLS = {"custom_jvp_call", "custom_vjp_call", "jaxdiff_call", "custom_linear_solve"}
# Their results hold entries of their inexact operands, rearranged.
MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "slice", "gather"),
    *("dynamic_slice", "dynamic_update_slice", "scatter", "concatenate", "stack", "pad"),
    *("split", "unstack", "select_n", "convert_element_type", "copy", "pvary", "name"),
    *("reshard", "sharding_constraint"),
}

_TAME = {
    *MOVES,
    *("add", "sub", "mul", "neg", "max", "min", "tanh", "logistic", "sin", "cos", "square"),
    *("dot_general", "conv_general_dilated", "reduce_sum", "reduce_max"),
    *("reduce_window_sum", "reduce_window_max"),
}
_LAYER_SIZE = 256


def indicates_mask(step: Step) -> bool:
    """Whether the result is zero wherever some boolean mask is False."""
    operands = step.operands
    if step.name == "mul":
        return operands[0].indicates or operands[1].indicates
    if step.name == "sub":
        return operands[0].scalar == 1 and operands[1].indicates and not operands[1].varies
    if step.name in ("div", "neg", "stop_gradient") or step.name in MOVES - {"select_n"}:
        return operands[0].indicates
    # `where(mask, 1.0, 0.0)` is a conversion too.
    cases = [node.scalar for node in operands[1:]]
    return step.name == "select_n" and 0 in cases and None not in cases


def is_host_mask(value: Any) -> bool:
    """NumPy converts a mask before JAX sees it, so a constant of zeros and ones counts as one."""
    if not isinstance(value, np.ndarray) or value.size < 2 or value.dtype.kind not in "iuf":
        return False
    value = np.asarray(value)
    return value.flat[0] in (0, 1) and bool(((value == 0) | (value == 1)).all())


def is_tame(step: Step) -> bool:
    """Whether the result has finite slopes wherever the program's inputs are finite."""
    is_scaling = step.name == "div" and bool(step.operands[1].scalar)
    is_safe = step.name in _TAME or is_scaling or _rectified(step) is not None
    return is_safe and all(node.is_tame for node in step.operands)


def is_layer_relu(step: Step) -> bool:
    """Whether a step is the ReLU of a large layer, with nothing singular before it.

    It can hide a fault only by switching off every unit that an infinite input feeds. Looking for
    that would cost a network that needs no repair a tenth of its time.
    """
    node = _rectified(step)
    if node is None or not node.is_tame:
        return False
    is_biased = node.step is not None and node.step.name == "add"
    terms = node.step.operands if node.step is not None and is_biased else [node]
    return any(
        x.step is not None
        and x.step.name in ("dot_general", "conv_general_dilated")
        and all(_is_large(factor) for factor in x.step.operands)
        for x in map(_untransposed, terms)
    )


def is_library_function(jaxpr: Any, name: str | None = None) -> bool:
    """Whether a jaxpr is of a function of JAX, optax or jaxdiff, and has `name` if one is given."""
    info = Scope.of(jaxpr).jaxpr.debug_info
    if info.func_filename is None or name not in (None, info.func_name):
        return False
    return author_of_file(info.func_filename) is Author.LIBRARY


def _rectified(step: Step) -> Node | None:
    if step.name == "max":
        x, y = step.operands
        return x if y.scalar == 0 else y if x.scalar == 0 else None
    is_relu = step.name == "custom_jvp_call" and is_library_function(
        step.params["call_jaxpr"], "relu"
    )
    return step.operands[0] if is_relu and len(step.operands) == 1 else None


def _untransposed(node: Node) -> Node:
    while node.step is not None and node.step.name in ("transpose", "reshape", "squeeze"):
        node = node.step.operands[0]
    return node


def _is_large(node: Node) -> bool:
    size = math.prod(node.shape)
    return isinstance(size, int) and size >= _LAYER_SIZE
