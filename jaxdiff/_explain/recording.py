"""Records what a function computes while it runs on real arrays, so Python may read them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxdiff._core import compat


def recorded(fun: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> Any:
    """The jaxpr of this one run of `fun`. What Python has read or decided is constant in it."""
    log: list[tuple[Any, ...]] = []

    def note(primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        source, context = source_info_util.current(), compat.equation_context()
        # Whatever is donated must stay readable, as it may turn out to be a constant.
        donated = params.get("donated_invars") or [False] * len(args)
        given = [x.copy() if d else x for x, d in zip(args, donated, strict=True)]
        result = primitive.bind(*given, **params)
        results = result if primitive.multiple_results else [result]
        log.append((primitive, args, params, results, source, context))
        return result

    with compat.evaluating_with(note):
        outputs = fun(*operands)

    def replay(*inputs: Any) -> list[Any]:
        known = dict(zip(map(id, operands), inputs, strict=True))
        for primitive, args, params, results, source, context in log:
            names = source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), context.manager:
                new = primitive.bind(*(known.get(id(x), x) for x in args), **params)
            new = new if primitive.multiple_results else [new]
            known.update(zip(map(id, results), new, strict=True))
        return [known.get(id(y), y) for y in outputs]

    return jax.make_jaxpr(replay)(*operands)
