"""Records what a function computes while it runs on real arrays, so Python may read them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from jaxdiff._core import compat
from jaxdiff._explain import state


def recorded(fun: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> Any:
    """The jaxpr of this one run of `fun`. What Python has read or decided is constant in it."""
    log: list[tuple[Any, ...]] = []

    refs: dict[int, Any] = {}

    def standing_in(ref: Any) -> Any:
        if id(ref) not in refs:
            refs[id(ref)] = jax.new_ref(ref[...])
        return refs[id(ref)]

    def on_device(y: Any) -> Any:
        """The array that Python has read a bad output from, if one is equal to it."""
        if isinstance(y, jax.Array) or np.isfinite(y).all():
            return y
        made = (x for entry in reversed(log) for x in entry[3] if state.is_readable(x))
        return next((x for x in made if state.equal(x, y)), y)

    def note(primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        source, context = source_info_util.current(), compat.equation_context()
        # Whatever is donated must stay readable, as it may turn out to be a constant.
        donated = params.get("donated_invars") or [False] * len(args)
        given = [x.copy() if d else x for x, d in zip(args, donated, strict=True)]
        given = [standing_in(x) if isinstance(x, jax.Ref) else x for x in given]
        result = primitive.bind(*given, **params)
        results = result if primitive.multiple_results else [result]
        log.append((primitive, args, params, results, source, context))
        return result

    with compat.evaluating_with(note):
        outputs = fun(*operands)
    outputs = list(map(on_device, outputs))

    def replay(*inputs: Any) -> list[Any]:
        known = dict(zip(map(id, operands), inputs, strict=True))
        for primitive, args, params, results, source, context in log:
            names = source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), context.manager:
                new = primitive.bind(*(known.get(id(x), x) for x in args), **params)
            new = new if primitive.multiple_results else [new]
            known.update(zip(map(id, results), new, strict=True))
        # An unknown output may have been computed, so it must not pass for a filler.
        return [known[id(y)] if id(y) in known else jnp.multiply(y, 1) for y in outputs]

    return jax.make_jaxpr(replay)(*operands)
