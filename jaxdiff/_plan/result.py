"""What `plan` returns."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxdiff._core.report import Finding
from jaxdiff._plan import graph, page, text


@dataclass(frozen=True, eq=False, repr=False)
class Request:
    """A derivative that JAX must build, of one function or loop called in one way.

    `Plan` describes its fields.
    """

    name: str
    mode: str
    rule: str
    file: str | None
    line: int | None
    needs: tuple["Request", ...]
    arguments: str
    blocked: bool

    def __repr__(self) -> str:
        # Spelling out `needs` would take exponential time.
        return f"<Request {text.describe(self)}>"


class Residual(NamedTuple):
    """What the backward pass keeps of one line's results, or of one argument.

    Attributes:
        nbytes: The size in bytes.
        arrays: The number of arrays.
        source: The text of the line, or a description such as `"argument params"`.
        file: The user's file, for a line.
        line: The line in `file`.
    """

    nbytes: int
    arrays: int
    source: str
    file: str | None
    line: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a derivative will be built. It prints as a tree, and draws itself in a notebook.

    There is a request for each way in which a jitted or checkpointed function, a function with a
    custom rule, or a loop is called. Plain Python functions and the branches of a `cond` count as
    their caller. A function of JAX or jaxdiff appears only if it has a rule or a loop.

    | A request's | Holds |
    |---|---|
    | `name` | The name of the function, or of the loop's body. |
    | `mode` | `"forward"`, `"reverse"`, `"forward-over-reverse"`, or `"none"` if it is only run. |
    | `rule` | How it is differentiated: see below. |
    | `file`, `line` | The definition, or your call of a loop or a library function. |
    | `needs` | The requests that it makes. |
    | `arguments` | The types of its first operands. A star marks a differentiated one. |
    | `blocked` | Whether a blocker lies in it, at any depth. |

    The rule is `"function"` for the planned function itself, or else `"jit"`, `"checkpoint"`,
    `"scan"`, `"while_loop"`, `"custom_jvp"`, `"custom_vjp"`, `"jaxdiff.custom_vjp"` or
    `"custom_linear_solve"`.

    The drawing needs Graphviz's `dot` program on the `PATH`. Without it, or for a large plan, the
    requests are a table. Long listings are cut short, but the attributes are complete.

    Attributes:
        mode: The `mode` that `plan` was given.
        requests: A request for each named function and loop, callees first, and last the function
            itself.
        blockers: A `Finding` for each thing that would make the derivative fail.
        residual_bytes: How much `jax.vjp` keeps for the backward pass. It is 0 in forward mode,
            and `None` if the derivative is blocked before that is known, or too large to measure.
            For a Hessian it is that of the gradient, and each column adds at most as much again.
        residuals: Those bytes by line and argument, the largest first. Each row has `nbytes`,
            `arrays`, `source`, `file` and `line`.

    Examples:
        >>> def loss(x):
        ...     return jax.lax.while_loop(lambda x: x < 10, jnp.exp, x)
        >>> [blocker.kind for blocker in jd.plan(loss)(1.0).blockers]
        ['while_loop']
        >>> jd.plan(loss, mode="jvp")(1.0).blockers
        []
    """

    mode: str
    requests: tuple[Request, ...]
    blockers: list[Finding]
    residual_bytes: int | None
    residuals: tuple[Residual, ...]

    def to_dot(self) -> str:
        """Returns the graph of the requests in Graphviz's DOT language.

        Examples:
            >>> print(jd.plan(jnp.sin)(1.0).to_dot())
            digraph plan {
            ...
            }
        """
        return graph.dot(self.requests)

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.render(self)
