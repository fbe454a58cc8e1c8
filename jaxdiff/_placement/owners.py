"""Tells the user's code from an installed package's, and finds what a package's objects hold."""

import contextlib
import csv
import functools
import gc
import inspect
import json
import os
import pathlib
import sys
import urllib.parse
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxdiff._core import compat
from jaxdiff._core.source import Author, author_of, author_of_file, is_installed
from jaxdiff._placement.hosts import is_host_array

# An installed package goes by its name.
Owner = Author | str

# By file. A plain dictionary, because the profile hook reads it for every call.
OWNERS: dict[str, Owner] = {}
_CLAIMED: set[str] = set()
_TREE_FILES = {fun.__code__.co_filename for fun in (jax.tree.map, jax.tree_util.tree_map)}

_REGISTRY: Any = jax.tree_util.default_registry
# What leads to whole programs, or to the whole process.
_OPAQUE = (
    *(ModuleType, type, FrameType, CodeType, np.ndarray, np.dtype, type(_REGISTRY)),
    *(jax.Array, jax.core.Tracer, jax.core.Trace, core.Jaxpr, core.ClosedJaxpr, core.Primitive),
)
_NATIVE = {*sys.stdlib_module_names, "jax", "jaxlib"} - {"__main__"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes}


def owner_of(code: CodeType) -> Owner:
    """Whose function it is."""
    return author_of(code) if code.co_filename == "<string>" else owner_of_file(code.co_filename)


def owner_of_file(file: str) -> Owner:
    """Whose file it is. The user's own project is the user's, even where it is installed."""
    owner = OWNERS.get(file)
    if owner is None:
        owner = author_of_file(file)
        # Methods that a class decorator has generated, like `tree.map`, only pass values on.
        if file in _TREE_FILES or (file.startswith("<") and "generated" in file):
            owner = Author.NEUTRAL
        elif owner is Author.USER and (found := _installation(file)):
            site, name = found
            owner = owner if name in _CLAIMED or name in _built_here(site) else name
        if file != "<string>":
            OWNERS[file] = owner
    return owner


def claim_caller() -> None:
    """Counts the package that is asking for a check as the user's own."""
    frame = inspect.currentframe()
    while frame is not None and author_of(frame.f_code) is not Author.USER:
        frame = frame.f_back
    if frame is not None and isinstance(name := owner_of(frame.f_code), str):
        _CLAIMED.add(name)
        OWNERS.clear()


def _installation(file: str) -> tuple[pathlib.Path, str] | None:
    """The directory in which a file is installed, and the name of its top-level package."""
    parts = pathlib.Path(file).parts
    sites = [i + 1 for i, part in enumerate(parts[:-1]) if is_installed(part)]
    if not sites:
        return None
    return pathlib.Path(*parts[: sites[-1]]), sys.intern(parts[sites[-1]].removesuffix(".py"))


@functools.cache
def _built_here(site: pathlib.Path) -> set[str]:
    """The packages that were installed from a source directory of this machine (PEP 610)."""
    names = set()
    for record in site.glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            url = urllib.parse.urlparse(json.loads(record.read_bytes())["url"])
            # Conda's packages name the directory of the machine that built them.
            if url.scheme == "file" and os.path.isdir(_local_path(url.path)):
                rows = csv.reader(record.with_name("RECORD").read_text("utf-8").splitlines())
                names |= {row[0].partition("/")[0].removesuffix(".py") for row in rows if row}
    return names


def _local_path(path: str) -> str:
    from urllib.request import url2pathname  # Slow to import, and seldom needed.

    return url2pathname(path)


def owner_of_class(kind: type) -> Owner:
    """Whose class it is. One that no file defines is the user's, unless it is built in."""
    name = str(getattr(kind, "__module__", ""))
    if file := getattr(sys.modules.get(name), "__file__", None):
        return owner_of_file(file)
    return Author.NEUTRAL if name.partition(".")[0] in _NATIVE else Author.USER


class Holding(NamedTuple):
    """A host array or a Python function that an object refers to, however indirectly.

    Attributes:
        value: The array or the function.
        package: For an array, the package whose object or function is the nearest to hold it.
        is_private: Whether it is an attribute of a user's object, which a package seldom reads.
    """

    value: Any
    package: str | None = None
    is_private: bool = False


class Holdings:
    """Searches objects. One that an earlier search has met is searched again only if it is given.

    The user's functions are not entered: what they do with their arrays shows when they run. Arrays
    in the static part of a package's pytree are left out. The package has chosen to keep them on
    the host, and `to_device` cannot move them.
    """

    def __init__(self) -> None:
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __call__(self, values: Iterable[Any]) -> Iterator[Holding]:
        pending: list[tuple[Any, str | None, bool, bool, bool]]
        pending = [(x, None, False, False, True) for x in values]
        seen: dict[int, Any] = {}
        while pending:
            x, package, is_private, is_static, is_given = pending.pop()
            if id(x) in seen:
                continue
            if _is_data(x):
                yield from [] if is_static else [Holding(x, package, is_private)]
                continue
            seen[id(x)] = x
            if issubclass(type(x), _OPAQUE):
                continue
            is_function = type(x) is FunctionType
            if id(x) in self._met and (is_function or not is_given):
                continue
            with contextlib.suppress(TypeError):
                self._met[id(x)] = x
            owner = owner_of(x.__code__) if is_function else owner_of_class(type(x))
            if is_function:
                yield Holding(x)
            elif owner is Author.USER:
                yield from map(Holding, _methods(type(x)))
            is_static = is_static and not callable(x) and owner is not Author.USER
            package = owner if isinstance(owner, str) else package
            if node := _pytree_node(x):
                groups = [(node[0], is_static), ([node[1]], is_static or isinstance(owner, str))]
            else:
                groups = [(_referents(x, owner), is_static)]
                is_private = is_private or owner is Author.USER
            is_given = is_given and type(x) in (tuple, list, dict)
            for parts, static in groups:
                pending += [
                    (y, package, is_private, static, is_given)
                    for y in parts
                    if type(y) not in _PLAIN
                ]


def _is_data(x: Any) -> bool:
    """Whether `x` is a host array that a program could hold, and that JAX has not made."""
    if issubclass(type(x), np.ndarray):
        return is_host_array(x) and x.dtype.kind not in "OSU" and not compat.is_staged_array(x)
    try:
        return is_host_array(x)
    except Exception:  # Anything at all passes by here.
        return False


def _methods(kind: type) -> Iterator[FunctionType]:
    """The methods of a user's class that a package may call."""
    for base in (base for base in kind.__mro__ if owner_of_class(base) is Author.USER):
        for name, method in vars(base).items():
            if name == "__call__" or not name.startswith(("_", "tree_")):
                # Class decorators wrap methods in descriptors of their own.
                parts = [method] if type(method) is FunctionType else gc.get_referents(method)
                yield from (x for x in parts if type(x) is FunctionType)


def _pytree_node(x: Any) -> tuple[list[Any], Any] | None:
    """The children and the static part of an object, if it is a pytree and not half constructed."""
    if type(x) in (tuple, list, dict):
        return None
    try:
        children, static = _REGISTRY.flatten_one_level(x)
        return list(children), static
    except Exception:
        return None


def _referents(x: Any, owner: Owner) -> list[Any]:
    if type(x) is FunctionType:
        parts = [x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__.get("__wrapped__")]
        return [] if owner is Author.USER else parts
    if type(x) is MethodType and type(x.__func__) is FunctionType:
        is_users = owner_of(x.__func__.__code__) is Author.USER
        return [x.__func__] if is_users else [x.__func__, x.__self__]
    if compat.is_jitted(x):
        return [getattr(x, "__wrapped__", None)]
    return gc.get_referents(x)
