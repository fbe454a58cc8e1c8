"""The one form in which every tool sees a program: steps that turn nodes into nodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxdiff._core import compat
from jaxdiff._core.compat import P
from jaxdiff._core.primitives import FOREIGN, OPAQUE, RECORDS, Labels
from jaxdiff._trace_key import REPAIR

T = TypeVar("T")


def is_inexact(x: Any) -> bool:
    return hasattr(x, "dtype") and _is_inexact(x.dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def replaced(values: Sequence[Any], chosen: Sequence[bool], new: Iterable[Any]) -> list[Any]:
    """Returns `values` with the chosen ones replaced, in order, by `new`."""
    rest = iter(new)
    return [next(rest) if c else x for x, c in zip(values, chosen, strict=True)]


class Node:
    """A value: a `constant`, or else the result of `step` or the input at this `position`."""

    __slots__ = ("aval", "constant", "is_array", "is_inexact", "position", "step")

    def __init__(
        self, aval: Any, step: "Step | None" = None, constant: Any = None, position: int = 0
    ) -> None:
        self.aval, self.step, self.constant, self.position = aval, step, constant, position
        self.is_array = isinstance(aval, jax.core.ShapedArray)
        self.is_inexact = self.is_array and is_inexact(aval)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def is_ref(self) -> bool:
        return isinstance(self.aval, jax.ref.AbstractRef)

    @property
    def is_on_host(self) -> bool:
        """Whether it is a constant that NumPy or Python holds."""
        return isinstance(self.constant, np.ndarray | np.generic | int | float | complex)

    @property
    def scalar(self) -> Any:
        """The number that every entry holds, if that is known at trace time."""
        node, casts = self, []
        while node.step is not None and node.step.primitive in _COPIES:
            if node.step.primitive is P.convert_element_type:
                casts.append(node.aval.dtype)
            node = node.step.operands[0]
        if not node.is_on_host or node.shape or node.aval.dtype == jax.dtypes.float0:
            return None
        value = np.asarray(node.constant)
        return value.item() if all(_survives(value, x, self.aval.dtype) for x in casts) else None


_COPIES = {P.broadcast_in_dim, P.convert_element_type, P.pvary, P.copy, P.stage}


def _survives(value: np.ndarray, cast: Any, final: Any) -> bool:
    """Whether a cast keeps a number, to the precision of the dtype in which that ends up."""
    if value.imag and cast.kind != "c":
        return False
    if _is_inexact(cast) and _is_inexact(final) and jnp.finfo(cast).nmant >= jnp.finfo(final).nmant:
        return True
    with np.errstate(all="ignore"):
        return value.real.astype(cast).item() == value.real.item()


class Body(NamedTuple):
    """A program that a step runs, and the position of the operand that each input takes."""

    program: "Program"
    positions: Sequence[int]

    def select(self, operands: Sequence[T]) -> list[T]:
        return [operands[i] for i in self.positions]


class Layout(NamedTuple):
    """The programs of a step, and the roles of its operands.

    Attributes:
        bodies: Each returns the step's results. There are several only as branches.
        helpers: The other programs, such as a loop's condition.
        carry: The operands that the leading results take the place of, from one turn to the next.
        rows: The operands of which each turn takes one row. Other results are stacked likewise.
    """

    bodies: Sequence[Body] = ()
    helpers: Sequence[Body] = ()
    carry: range = range(0)
    rows: Collection[int] = ()


Run = Callable[["Program", Sequence[Any]], list[Any]]


class Control:
    """The adapter of a primitive that holds programs. This one knows only where they are.

    Attributes:
        name: What users call the construct, if it is a function or a loop of theirs.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def layout(self, eqn: core.JaxprEqn, read: Callable[[Any], "Program"]) -> Layout:
        """`read` turns a jaxpr into a program."""
        return Layout(helpers=[Body(read(jaxpr), ()) for jaxpr in subjaxprs(eqn.params.values())])

    def rebuild(self, step: "Step", run: Run, operands: Sequence[Any]) -> list[Any]:
        """Applies a step to `operands`, with `run(program, inputs)` in place of each program."""
        raise NotImplementedError

    def expansion(self, step: "Step") -> "Program | None":
        """The program whose steps can take the place of this one, if there is one."""
        return None

    def inside(self, step: "Step") -> contextlib.AbstractContextManager[Any]:
        """The context in which the step's programs were traced."""
        return contextlib.nullcontext()


CONTROLS: dict[core.Primitive, Control] = {}
_UNKNOWN = Control()
_NO_PROGRAMS = Layout()


def subjaxprs(params: Iterable[Any]) -> Iterator[Any]:
    for param in params:
        if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            yield param
        elif isinstance(param, tuple | list):
            yield from subjaxprs(param)


class Step:
    """An equation, applied to nodes.

    Attributes:
        primitive: The primitive that it acts as.
        record: What is known of that primitive.
        control: Its adapter, if it holds programs.
        is_altered: Whether it no longer runs as it was traced, so that it must be rebuilt.
        memo: What has been worked out about the equation, which its copies share.
    """

    __slots__ = (
        *("_layout", "control", "eqn", "is_altered", "memo"),
        *("operands", "primitive", "read", "record", "results", "source_info"),
    )

    def __init__(self, eqn: core.JaxprEqn, operands: list[Node], read: "_Reader") -> None:
        self.eqn, self.operands, self.read = eqn, operands, read
        self.source_info: Any = eqn.source_info
        self.results = [Node(var.aval, self, None, i) for i, var in enumerate(eqn.outvars)]
        self.primitive = compat.classic(eqn)
        self.record = RECORDS.get(self.primitive) or FOREIGN.get(self.primitive.name, OPAQUE)
        self.control = CONTROLS.get(self.primitive)
        if (
            self.control is None
            and self.record.axes is None
            and any(subjaxprs(self.params.values()))
        ):
            self.control = _UNKNOWN
        self.is_altered = False
        self.memo: dict[Any, Any] = {}
        self._layout: Layout | None = None if self.control else _NO_PROGRAMS

    def copy(self, operands: list[Node], layout: Layout | None = None) -> "Step":
        """The same equation on other operands, and perhaps with other programs."""
        step = Step.__new__(Step)
        step.eqn, step.read, step.source_info = self.eqn, self.read, self.source_info
        step.primitive, step.record, step.control = self.primitive, self.record, self.control
        step.memo, step.is_altered, step._layout = self.memo, self.is_altered, layout or self.layout
        step.operands = operands
        step.results = [Node(var.aval, step, None, i) for i, var in enumerate(self.eqn.outvars)]
        return step

    def with_equation(self, eqn: core.JaxprEqn) -> "Step":
        """The same step, where its equation has other settings."""
        step = self.copy(self.operands)
        step.eqn = eqn
        return step

    def alter(self, layout: Layout) -> None:
        """Gives the step other programs, or other roles for its operands."""
        self._layout, self.is_altered = layout, True

    def adapter(self, kind: type[T]) -> T:
        """Its `control`, where that is known to be of this class."""
        assert isinstance(self.control, kind)
        return self.control

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = (self.control or _UNKNOWN).layout(self.eqn, self.read)
        return self._layout

    @property
    def body(self) -> "Program":
        """The program of a call or a loop, or the code of a function with a rule."""
        return self.layout.bodies[0].program

    @property
    def programs(self) -> list["Program"]:
        return [body.program for body in (*self.layout.helpers, *self.layout.bodies)]

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) and compat.has_side_effects(self.eqn)

    @property
    def labels(self) -> tuple[Sequence[Labels], Sequence[Labels]]:
        """The labels of the operands' axes, and of the results'."""
        if "labels" not in self.memo:
            assert self.record.axes is not None
            self.memo["labels"] = self.record.axes(self.eqn)
        return self.memo["labels"]

    @property
    def squared(self) -> Node | None:
        """The operand that it squares, or whose squared magnitudes it sums."""
        x = self.operands[0] if self.operands else None
        if self.primitive is P.square or (
            self.primitive is P.integer_pow and self.params["y"] == 2
        ):
            return x
        if self.primitive is P.pow:
            return x if self.operands[1].scalar == 2 else None
        if self.primitive is not P.mul and not self.is_inner_product:
            return None
        x, y = (conj.operands[0] if (conj := made_by(z, P.conj)) else z for z in self.operands)
        return x if x is y else None

    @property
    def is_inner_product(self) -> bool:
        """Whether it pairs each entry of one operand with the same entry of the other."""
        return self.primitive is P.dot_general and self.labels[0][0] == self.labels[0][1]


def made_by(node: Node, *primitives: core.Primitive) -> Step | None:
    """The step that computes a node, if it applies one of these primitives."""
    return node.step if node.step is not None and node.step.primitive in primitives else None


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Program:
    """Steps in an order in which they can run.

    Attributes:
        jaxpr: The jaxpr that it was read from, if any.
        variables: The node of each variable of that jaxpr.
    """

    inputs: list[Node]
    steps: list[Step]
    outputs: list[Node]
    jaxpr: Any = None
    variables: dict[Any, Node] = dataclasses.field(default_factory=dict)
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for i, node in enumerate(self.inputs):
            node.position = i

    @staticmethod
    def of(jaxpr: Any, consts: Iterable[tuple[core.Var, Any]] = ()) -> "Program":
        """Reads an open or closed jaxpr. Those in it are read when needed, and each only once."""
        return _Reader().program(jaxpr, consts)

    @staticmethod
    def trace(fun: Callable[..., Sequence[Any]], *avals: Any) -> "Program":
        """The program of a function that returns a list of arrays."""
        consts = {}

        def traced(*inputs: Any) -> Sequence[Any]:
            outputs = fun(*inputs)
            consts.update(compat.staged_constants())
            return outputs

        return Program.of(jax.make_jaxpr(traced)(*avals), consts.items())

    def lift(self, chosen: Callable[[Any], bool]) -> list[Any]:
        """Turns the chosen constants of the jaxpr into further inputs, and returns their values."""
        nodes = [
            x for x in self.variables.values() if x.constant is not None and chosen(x.constant)
        ]
        values = [node.constant for node in nodes]
        for node in nodes:
            node.constant = None
        self.inputs += nodes
        self.jaxpr = None  # It holds the values too.
        self.__post_init__()
        return values


class _Reader:
    def __init__(self) -> None:
        self._known: dict[int, Program] = {}
        self.repair = REPAIR.value

    def __call__(self, jaxpr: Any) -> Program:
        """An inner program, which keeps its jaxpr and so its id. The outermost may let go."""
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = self.program(jaxpr)
        return self._known[id(jaxpr)]

    def program(self, jaxpr: Any, consts: Iterable[tuple[core.Var, Any]] = ()) -> Program:
        inner, values = compat.open_jaxpr(jaxpr)
        given = dict(zip(inner.constvars, values, strict=False))
        given |= {var: value for var, value in consts if var not in given}
        nodes: dict[Any, Node] = {var: Node(var.aval, None, value) for var, value in given.items()}
        inputs = [var for var in (*inner.constvars, *inner.invars) if var not in nodes]
        nodes.update((var, Node(var.aval)) for var in inputs)

        def read(atom: Any) -> Node:
            return (
                Node(atom.aval, None, atom.val) if isinstance(atom, core.Literal) else nodes[atom]
            )

        steps = []
        for eqn in inner.eqns:
            steps.append(Step(eqn, list(map(read, eqn.invars)), self))
            nodes.update(zip(eqn.outvars, steps[-1].results, strict=True))
        outputs = list(map(read, inner.outvars))
        return Program(list(map(read, inputs)), steps, outputs, jaxpr, nodes)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class Scope:
    """A program, and the step of the `parent` scope that runs it."""

    program: Program
    caller: Step | None = None
    parent: "Scope | None" = None

    def inside(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the program was traced."""
        scope = self
        while scope.caller is not None and scope.parent is not None:
            if scope.caller.control is not None and scope.caller.primitive is P.shard_map:
                return scope.caller.control.inside(scope.caller)
            scope = scope.parent
        return contextlib.nullcontext()


def scopes(root: Scope) -> Iterator[Scope]:
    """Yields `root` and every scope in it, outer before inner and in program order.

    A program that several steps share comes once, so the time is linear in the size of the whole
    even when the number of calls is exponential. Depth costs no Python stack.
    """
    pending, seen = [root], set()
    while pending:
        scope = pending.pop()
        if scope.program not in seen:
            seen.add(scope.program)
            yield scope
            steps = (step for step in scope.program.steps if step.control)
            pending += [Scope(p, step, scope) for step in steps for p in step.programs][::-1]


def all_steps(*programs: Program) -> Iterator[Step]:
    """The distinct steps of each program, and of those in it."""
    return (s for p in programs for scope in scopes(Scope(p)) for s in scope.program.steps)


def size(program: Program) -> int:
    return sum(1 for _ in all_steps(program))


@contextlib.contextmanager
def context_of(step: Step) -> Iterator[None]:
    """Gives new operations the source line, name and settings of a step."""
    source = step.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), step.eqn.ctx.manager:
        yield


def bind(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Applies a step's equation to values, in its own context."""
    primitive = step.eqn.primitive
    with context_of(step):
        results = primitive.bind(*operands, **primitive.get_bind_params(step.eqn.params))
    return list(results) if primitive.multiple_results else [results]


def evaluate(
    program: Program,
    inputs: Sequence[Any],
    apply: Callable[[Step, Sequence[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """Runs a program's steps in order, each through `apply`, and returns its outputs."""
    values = dict(zip(program.inputs, inputs, strict=True))
    for step in program.steps:
        results = apply(step, [values.get(x, x.constant) for x in step.operands])
        values.update(zip(step.results, results, strict=True))
    return [values.get(x, x.constant) for x in program.outputs]


def on_demand(
    goal: Any, known: Any, needs: Callable[[Any], Iterable[Any]], compute: Callable[[Any], None]
) -> Any:
    """Returns `known[goal]`, which `compute` sets once all it `needs` is known. No recursion."""
    pending = [] if goal in known else [(goal, iter(needs(goal)))]
    while pending:
        top, rest = pending[-1]
        missing = next((other for other in rest if other not in known), None)
        if missing is None:
            compute(top)
            pending.pop()
        else:
            pending.append((missing, iter(needs(missing))))
    return known[goal]
