"""Whose code a frame runs, and which of the user's lines a step came from."""

import enum
import functools
import importlib.util
import inspect
import linecache
import os
import re
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from jaxdiff._core.ir import Scope, Step


class Author(enum.Enum):
    """Whose code it is. `NEUTRAL` code, such as NumPy's, acts for whoever called it."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    NEUTRAL = enum.auto()


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    @classmethod
    def of(cls, frame: FrameType) -> "Location":
        """The line that a live frame is running."""
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    @property
    def text(self) -> str | None:
        """The source of the line. Notebook cells have one; strings given to `exec` do not."""
        return linecache.getline(self.file, self.line).strip() or None


@functools.cache
def _roots() -> list[tuple[str, Author]]:
    """Directories and their authors, the most specific first."""
    packages = {
        Author.LIBRARY: ("jax", "jaxlib", "optax", "jaxdiff"),
        Author.NEUTRAL: ("numpy", "opt_einsum", "ml_dtypes", "scipy"),
    }
    roots = [(sysconfig.get_path("stdlib"), Author.NEUTRAL)]
    for author, names in packages.items():
        for spec in filter(None, map(importlib.util.find_spec, names)):
            roots += [(path, author) for path in spec.submodule_search_locations or ()]
    roots = [(os.path.join(os.path.realpath(path), ""), author) for path, author in roots]
    return sorted(roots, key=lambda root: -len(root[0]))


@functools.lru_cache(maxsize=4096)
def author_of_file(file: str) -> Author:
    """Who wrote a file. Packages other than JAX, optax and jaxdiff count as the user's."""
    if file.startswith("<"):
        return Author.NEUTRAL if file.startswith("<frozen ") else Author.USER
    path = os.path.realpath(file)
    for root, author in _roots():
        if path.startswith(root):
            # Outside a virtual environment, packages are installed within the standard library.
            return Author.USER if is_installed(path[len(root) :]) else author
    return Author.USER


def author_of(code: CodeType) -> Author:
    """Who wrote a function."""
    # The generated methods of dataclasses and named tuples share a file name with `exec`.
    if code.co_filename == "<string>" and (
        code.co_qualname.startswith("__create_fn__") or code.co_varnames[:1] == ("_cls",)
    ):
        return Author.NEUTRAL
    return author_of_file(code.co_filename)


def unwrapped(fun: Any) -> Any:
    while isinstance(fun := inspect.unwrap(fun), functools.partial):
        fun = fun.func
    return fun


def code_of(fun: Any) -> CodeType | None:
    """The code of a Python callable, beneath any wrappers."""
    fun = unwrapped(fun)
    return getattr(fun, "__code__", None) or getattr(type(fun).__call__, "__code__", None)


def is_installed(file: str) -> bool:
    """Whether a file belongs to an installed package, which the user would rather not edit."""
    return "site-packages" in file or "dist-packages" in file


def package_of(file: str) -> str | None:
    """The name of the installed package that a file belongs to."""
    match = re.search(r".*(?:site|dist)-packages[/\\](\w+)", file)
    return match and match[1]


def own_frame(frame: FrameType | None) -> FrameType | None:
    """The first frame, from `frame` outwards, that is the user's and in no installed package."""
    while frame is not None:
        if author_of(frame.f_code) is Author.USER and not is_installed(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return frame


def calling_line() -> Location | None:
    """The user's line that is running now."""
    frame = own_frame(inspect.currentframe())
    return None if frame is None else Location.of(frame)


def user_frames(step: Step) -> Iterator[tuple[CodeType, int]]:
    """The user's code, and the offset in it, of each frame that led to a step, innermost first."""
    traceback = step.source_info.traceback
    frames = () if traceback is None else zip(*traceback.raw_frames(), strict=True)
    return (frame for frame in frames if author_of(frame[0]) is Author.USER)


def callers(step: Step | None, scope: Scope | None) -> Iterator[Step]:
    """A step of `scope`, and then those around it. A traceback ends at the nearest `jit`."""
    while True:
        if step is not None:
            yield step
        if scope is None:
            return
        step, scope = scope.caller, scope.parent


def user_lines(step: Step | None, scope: Scope | None) -> Iterator[Location]:
    """The user's lines that led to a step of `scope`, innermost first."""
    for caller in callers(step, scope):
        for code, offset in user_frames(caller):
            line = caller.source_info.traceback.code_addr2line(code, offset)
            yield Location(code.co_filename, line, code.co_name)


def locate(step: Step | None, scope: Scope | None) -> Location | None:
    """The user's line that made a step of `scope`, outside installed packages if possible."""
    own = (line for line in user_lines(step, scope) if not is_installed(line.file))
    return next(own, None) or next(user_lines(step, scope), None)


def library_calls(step: Step | None, scope: Scope | None) -> Iterator[CodeType]:
    """The library functions between a step and the user's nearest line, innermost first."""
    for caller in callers(step, scope):
        traceback = caller.source_info.traceback
        for code in [] if traceback is None else traceback.raw_frames()[0]:
            author = author_of(code)
            if author is Author.USER:
                return
            if author is Author.LIBRARY:
                yield code
