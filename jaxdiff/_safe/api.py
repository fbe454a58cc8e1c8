"""The public `safe`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff._core import compat, control
from jaxdiff._core.arguments import is_float
from jaxdiff._core.depth import within_recursion_limit
from jaxdiff._core.flat import TooLarge
from jaxdiff._core.inner import Repair, is_part, repairing
from jaxdiff._core.ir import Node, Program, all_steps
from jaxdiff._core.key import TraceCache, key_of
from jaxdiff._core.refs import can_discharge, without_refs
from jaxdiff._safe import loops, products, solves  # noqa: F401  They fill in `RULES`.
from jaxdiff._safe.custom import has_users_rule
from jaxdiff._safe.cuts import is_perturbed, reroute
from jaxdiff._safe.determinants import determinants
from jaxdiff._safe.facts import FACTS, TANGENT, VARYING, Extent, Fact, of_constant, runs_once
from jaxdiff._safe.frame import Frame, Settings
from jaxdiff._safe.frameworks import Models, is_model, mapped, refusing_sites
from jaxdiff._safe.infinities import mark
from jaxdiff._safe.kinks import KinkBuilder
from jaxdiff._safe.limits import take_limits
from jaxdiff._safe.masks import ALL, NONE, Mask
from jaxdiff._safe.overflows import absorb
from jaxdiff._safe.ties import ties, with_all_digits
from jaxdiff._safe.values import Values
from jaxdiff._safe.weights import repair_products

F = TypeVar("F", bound=Callable[..., Any])


def safe(fun: F, *, has_aux: bool = False, kinks: bool = True, values: bool = False) -> F:
    """Returns `fun` with the same values, and with its derivatives repaired.

    An entry that cannot reach the output, because a `where`, a mask, a clip, a maximum or an index
    drops it, adds exactly zero to every derivative, whatever it holds. At a removable singularity
    or a tie in `eigh` or `svd`, the derivative is the true one, or else not finite. A true
    singularity on a live path stays non-finite. If `jax.jit(jax.grad(fun))` runs, so does it with
    `safe(fun)`, but `jax.linear_transpose` cannot transpose a repaired function.

    Without `jit`, the function is traced on every call, so it sees a variable that has changed.
    Prints and other effects happen once. A `pure_callback` may be called again.

    **What discards an entry.** The singular operation may come before the discard, as in
    `maximum(sqrt(x), 0.1)`, or after it, as in `arccos(clip(x, -1, 1))`.

    | Code | Discards |
    |---|---|
    | `where`, `select`, `where=`, `nan_to_num`, `nansum`, `jd.masked` | What is not taken |
    | `maximum`, `minimum`, `clip`, `relu`, `max`, `min` | What loses; a tie or a NaN does not |
    | Pooling, `top_k` | What JAX does not pick |
    | Slices, gathers, `.at[].set` | What is not read, or is overwritten |
    | A factor that is not differentiated, such as a mask | What its zeros multiply |
    | An infinity that is not differentiated | What it is added to or multiplied by |

    XLA turns `mask.astype(float) * x` into a select, so a NaN under the mask is NaN eagerly and 0
    under `jit`. Where `safe` is differentiated, it gives the 0.

    **What it sees through.** Array operations, batched linear algebra, refs, and the code inside
    `jit`, `vmap`, `cond`, `checkpoint`, `scan`, `while_loop`, `shard_map`, `custom_root`,
    `custom_linear_solve` and `compute_on`. Any other primitive, such as a callback or a collective,
    discards nothing.

    A function with a custom rule keeps it, and the rule's code is repaired too. An entry is
    discarded there only if both the function and its rule leave it out, so a straight-through
    estimator still passes its gradient. Code that a rule differentiates, such as a solver's vector
    field, is repaired as well. For this `safe` wraps JAX's internal `jvp` and `linearize`, which
    act as ever outside its traces. The search of `minimize` follows the plain gradient, unless you
    give it a `safe` function.

    **Guards.** A guard or a floor up to 2e-5 wide (2e-7 on a square), such as `isclose` or a
    divisor `r + 1e-12`, only keeps a singular point out. Within it the derivatives are the
    formula's, if the guarded value agrees with the formula's limit. A wider guard, or one around a
    jump or a pole, keeps the derivatives of its branch.

    **Switches that lie apart.** Kinks or jumps may cancel across a loop, a checkpoint or an index,
    where no series follows. If up to 500 operations follow them, `safe` compares their slope with
    those nearby, at several times the cost, and gives NaN where those agree and JAX's differs. The
    comparison can miss, and after more operations JAX's slope stays.

    **Precision.** Matrix products and convolutions that lead to or follow from a differentiated
    `eigh`, `eig`, `svd` or op of `jd.linalg` get `precision="highest"`, even if you chose less. On
    a GPU they then take longer, and have more digits. Those in `custom_vmap`, a kernel or a
    callback are out of reach.

    **What stays non-finite,** besides the limits in the manual:

    - A formula that indexes a direction and its length apart, or whose sum of squares lies in a
      loop or a custom rule without its root.
    - A second derivative through a true kink that moves, and that nonlinear code follows.
    - A tie whose vectors leave a loop or a solver's function, or meet the vector of a
      `custom_linear_solve`, before the loss has become smooth; or whose values are computed anew
      from the vectors.
    - A rule that computes with zeros in place of cotangents, when its function is differentiated
      inside another custom rule; and a guard on a cotangent, at second order.
    - What comes before a `custom_vjp` that takes a ref, if only a guard after it discards that.
    - In forward mode, a clip before a singular operation whose other operand is differentiated too,
      as in `relu(x) ** p` with `p < 1`.

    Args:
        fun: A function that `jax.jit` could trace. Arguments that are not traced already, such as
            strings, Python numbers and NumPy arrays, reach it as they are. It may change refs and
            the Flax NNX models among its arguments, and nothing else. Its custom rules may not
            close over a value that is being differentiated.
        has_aux: Whether `fun` returns a pair, whose second part must not keep entries alive.
            That part keeps its values and plain JAX's derivatives.
        kinks: Whether a norm that has a kink at zero gets a gradient of 0 there, and not NaN.
        values: Whether to repair values too: 0 / 0 at a removable singularity becomes the limit,
            and a NaN times a weight of zero becomes 0. Floats then reach `fun` as JAX arrays.

    Raises:
        ValueError: With its inner `jit`s inlined the function has more than a million operations,
            or its calls are nested beyond Python's recursion limit.

    Examples:
        >>> def loss(x):
        ...     return jnp.where(x > 0, jnp.sqrt(x), 0.0).sum()
        >>> x = jnp.array([-1.0, 4.0])
        >>> print(jax.grad(loss)(x), jax.grad(jd.safe(loss))(x))
        [ nan 0.25] [0.   0.25]
    """
    if not callable(fun):
        raise TypeError(
            f"safe: expected a function, got {type(fun).__name__}. "
            "Write `jd.safe(loss)(x)`, not `jd.safe(loss(x))`."
        )
    for name, flag in (("has_aux", has_aux), ("kinks", kinks), ("values", values)):
        if not isinstance(flag, bool):
            raise TypeError(f"safe: `{name}` must be True or False, got {flag!r}.")
    if is_model(model := fun.__self__ if inspect.ismethod(fun) else fun):
        method = fun.__func__ if inspect.ismethod(fun) else type(fun).__call__
        method = safe(method, has_aux=has_aux, kinks=kinks, values=values)
        return cast(F, functools.partial(method, model))

    @functools.wraps(fun, updated=())
    def safe_fun(*args: Any, **kwargs: Any) -> Any:
        def call(args: Any, kwargs: Any) -> Any:
            result = fun(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    "safe: with `has_aux=True` the function must return a pair (value, aux), but "
                    f"it returned {jax.tree.structure(result)}."
                )
            return result

        if not values and not compat.is_transforming():
            return call(args, kwargs)

        def repaired(*kinds: type) -> tuple[Models, Any]:
            convert = functools.partial(_for_jax, kinds)
            models = Models(mapped(convert, (args, kwargs)) if kinds else (args, kwargs))
            with within_recursion_limit("safe"), refusing_sites():
                run = functools.partial(models.run, call)
                return models, _repaired(run, has_aux, _builder(kinks, values))

        if not values:
            return Models.finish(*repaired())
        # NumPy or Python would compute with these before JAX sees them.
        try:
            done = repaired(np.ndarray, np.generic, float, complex)
        except (TypeError, ValueError):  # A number is an option, whose value the function reads.
            done = repaired(np.ndarray, np.generic)
        return Models.finish(*done)

    return cast(F, safe_fun)


def _for_jax(kinds: tuple[type, ...], x: Any) -> Any:
    return jnp.asarray(x) if isinstance(x, kinds) and is_float(x) else x


@functools.cache
def _builder(kinks: bool, values: bool) -> type[KinkBuilder]:
    class Repairs(KinkBuilder):
        passes = (with_all_digits, take_limits, ties, determinants)
        flattens, repairs_values = kinks, values

    return Repairs


@functools.cache
def _inner(kinks: bool, values: bool) -> Repair:
    return Repair(functools.partial(safe, kinks=kinks, values=values), values)


def _repaired(call: Callable[[], Any], has_aux: bool, builder: type[KinkBuilder]) -> Any:
    """`call` returns the function's result, and further auxiliary values."""
    seen: dict[str, Any] = {}

    def flat() -> list[Any]:
        result = call()
        leaves, seen["tree"] = jax.tree.flatten(result)
        seen["main"] = len(jax.tree.leaves(result[0][0] if has_aux else result[0]))
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        seen["leaves"] = [None if i in traced else x for i, x in enumerate(leaves)]
        seen["traced"] = list(traced)
        return list(traced.values())

    # The arguments are closed over, so only those that are traced already become inputs.
    with repairing(_inner(builder.flattens, builder.repairs_values)):
        program = Program.trace(flat)
    is_main = tuple(i < seen["main"] for i in seen["traced"])
    # An eager loop or branch is compiled whenever it is built, so it had better be built once.
    compiles = not compat.is_staging() and any(
        isinstance(step.control, control.Loop | control.Cond) for step in all_steps(program)
    )
    kinds = (jax.Array, np.ndarray, jax.Ref) if compiles else (jax.core.Tracer, jax.Ref)
    inputs = program.lift(lambda x: isinstance(x, kinds))
    facts = tuple(map(_fact, program.inputs, inputs, repeat(compat.rule_tangents())))
    run: Callable[..., list[Any]] = functools.partial(_run, program, facts, is_main, builder)
    if compiles:
        key = key_of(program, compat.derivative_order()), facts, is_main, builder
        run = _compiled.get(key, inputs, functools.partial(jax.jit, run), otherwise=run)

    leaves = seen["leaves"]
    for i, value in zip(seen["traced"], run(*inputs), strict=True):
        leaves[i] = value
    return jax.tree.unflatten(seen["tree"], leaves)


_compiled: TraceCache[Callable[..., list[Any]]] = TraceCache(32)


def _fact(node: Node, value: Any, tangents: Sequence[Any] = ()) -> Fact:
    if not isinstance(value, jax.core.Tracer) or not node.is_inexact:
        return of_constant(value, node)
    if compat.is_staged_from(value, tangents):
        return TANGENT._replace(extent=Extent.FULL)
    return VARYING if compat.is_differentiated(value) else Fact(Extent.UNIFORM)


def _run(
    program: Program,
    facts: Sequence[Fact],
    is_main: Sequence[bool],
    builder: type[KinkBuilder],
    *inputs: Any,
) -> list[Any]:
    own = builder()
    linear = [fact.is_tangent for fact in facts]
    own.main, own.in_rule, own.is_part = sum(is_main), any(linear), is_part()
    try:
        flat = own.flatten(program, fixed=[not fact.varies for fact in facts], linear=linear)
    except TooLarge as error:
        raise ValueError(f"safe: {error}") from None
    if can_discharge(flat):
        return _run_on_values(program, facts, is_main, builder, inputs)
    if builder.repairs_values:
        repair_products(flat, facts, program)
    absorb(flat, facts)
    mark(flat, facts, program, builder.repairs_values)

    active = [
        Mask.later((), functools.partial(is_perturbed, x))
        if fact.extent is Extent.UNIFORM
        else ALL
        if fact.varies
        else NONE
        for x, fact in zip(inputs, facts, strict=True)
    ]
    frame = Frame(flat, facts, inputs, Settings(builder, FACTS, has_users_rule(flat)), active)
    results = frame.run([ALL if main else NONE for main in is_main])
    # The cuts are right for the main output alone.
    plain = Values(flat, inputs, None)
    plain.given |= {y: x for y, x in frame.values.given.items() if y.step and runs_once(y.step)}
    return [
        value if main or not frame.facts[node].varies else reroute(value, plain[node])
        for main, node, value in zip(is_main, flat.outputs, results, strict=True)
    ]


def _run_on_values(
    program: Program,
    facts: Sequence[Fact],
    is_main: Sequence[bool],
    builder: type[KinkBuilder],
    inputs: Sequence[Any],
) -> list[Any]:
    """Reads the refs, repairs a program that has none, and writes back those that it changes."""
    pure = without_refs(program)
    refs = [i for i, node in enumerate(program.inputs) if node.is_ref]
    values = [x[...] if i in refs else x for i, x in enumerate(inputs)]
    facts = [_fact(pure.inputs[i], values[i]) if i in refs else f for i, f in enumerate(facts)]
    results = _run(pure, facts, [*is_main, *[True] * len(refs)], builder, *values)
    for i, node, value in zip(
        refs, pure.outputs[len(is_main) :], results[len(is_main) :], strict=True
    ):
        if node is not pure.inputs[i]:
            inputs[i][...] = value
    return results[: len(is_main)]
