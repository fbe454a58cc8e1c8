"""Rebuilds a loop, branch or other step with bodies, around a new way of running those."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdiff._core import compat
from jaxdiff._core.evaluate import context_of
from jaxdiff._safe.build import Builder, bodies
from jaxdiff._safe.program import Program, Step
from jaxdiff._sharding import broadcast_like

Run = Callable[[Program, Sequence[Any]], list[Any]]


def rebuilt(step: Step, run: Run, operands: Sequence[Any], builder: Builder) -> list[Any]:
    """Applies a step to `operands`, with `run(body, inputs)` in place of each body."""
    if step.name == "remat2":
        return checkpoint(step, lambda: run(step.bodies[0], operands))
    if step.name == "cond":
        return switch(step, operands[0], lambda body: run(body, operands[1:]))
    if step.name == "while":
        return _while(step, run, operands)
    if step.name == "shard_map":
        return shard_map(step, run, operands, builder)
    consts, carry, xs = scan_parts(step, operands)

    def advance(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(step.bodies[0], [*consts, *carry, *x])
        return results[: len(carry)], results[len(carry) :]

    carry, ys = scan(step, advance, carry, xs)
    return [*carry, *ys]


def scan_parts(step: Step, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits one item for each operand of a `scan` into constants, carries and sequences."""
    n, m = compat.scan_layout(step.eqn)
    return list(items[:n]), list(items[n : n + m]), list(items[n + m :])


def scan(
    step: Step, advance: Callable[[Any, Any], Any], carry: Any, xs: Any, backwards: bool = False
) -> Any:
    params = step.params
    with context_of(step.eqn):
        reverse = params["reverse"] != backwards
        # `scan` cannot be told a symbolic length, but finds it in the sequences.
        length = None if jax.export.is_symbolic_dim(params["length"]) else params["length"]
        return lax.scan(advance, carry, xs, length, reverse, params["unroll"])


def switch(step: Step, index: Any, run: Callable[[Program], Any]) -> Any:
    branches = [lambda body=body: run(body) for body in step.bodies]
    platforms = step.params.get("branches_platforms")
    with context_of(step.eqn):
        if platforms is None:
            return lax.switch(index, branches)
        # A branch may hold operations that only its own platform can compile.
        pairs = zip(platforms, branches, strict=True)
        return lax.platform_dependent(**{p: f for names, f in pairs for p in names or ["default"]})


def checkpoint(step: Step, run: Callable[[], list[Any]]) -> list[Any]:
    prevent_cse = any(jax.tree.leaves(step.params["prevent_cse"]))
    with context_of(step.eqn):
        return jax.checkpoint(run, prevent_cse=prevent_cse, policy=step.params["policy"])()


def shard_map(
    step: Step,
    run: Run,
    operands: Sequence[Any],
    builder: Builder,
    extra_specs: Sequence[Any] = (),
) -> list[Any]:
    """Operands after the step's own are split by `extra_specs`, and reach `run` after its own."""

    def local(*inputs: Any) -> tuple[Any, ...]:
        # The body is built here, where the mesh's axes are manual.
        return tuple(run(builder.fresh().build(*bodies(step.eqn, step.operands)[0]), inputs))

    params = step.params
    with context_of(step.eqn):
        mapped = jax.shard_map(
            local,
            mesh=params["mesh"],
            in_specs=(*params["in_specs"], *extra_specs),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return list(mapped(*operands))


def _while(step: Step, run: Run, operands: Sequence[Any]) -> list[Any]:
    n, m = step.params["cond_nconsts"], step.params["body_nconsts"]
    test, body = step.bodies

    def goes_on(carry: list[Any]) -> Any:
        return run(test, [*operands[:n], *carry])[0]

    def advance(carry: list[Any]) -> list[Any]:
        results = run(body, [*operands[n : n + m], *carry])
        if not test.outputs[0].shape:
            return results
        # Under `vmap` the loop runs until every row has finished, and finished rows stand still.
        rows = goes_on(carry)
        masks = [broadcast_like(rows, jax.typeof(x), range(rows.ndim)) for x in carry]
        return list(map(lax.select, masks, results, carry))

    with context_of(step.eqn):
        return lax.while_loop(lambda c: jnp.any(goes_on(c)), advance, list(operands[n + m :]))
