"""What the sharding tests share."""

import functools
import re

import jax
import numpy as np
from jax.sharding import AxisType

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# These programs run once on a few numbers, so optimising the machine code would be their cost.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
jit_once = functools.partial(jax.jit, compiler_options=QUICK)


def line(kind):
    return jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices("cpu"))


def square(first, second):
    return jax.make_mesh((2, 2), ("i", "j"), (first, second), devices=jax.devices("cpu"))


def put(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def is_split_like(a, b):
    return a.sharding.is_equivalent_to(b.sharding, a.ndim)


def gathers(compiled):
    """The lines of a compiled program that collect or exchange the parts of an array."""
    return re.findall(r"^.* all-(?:gather|to-all)(?:-start)?\(.*$", compiled.as_text(), re.M)


def assert_same(found, expected, tolerance=1e-11):
    def check(path, a, b):
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=name)

    jax.tree.map_with_path(check, found, expected)
