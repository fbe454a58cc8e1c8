"""Right gradients for JAX: repairs NaN gradients, and names the line at fault."""

# Exports load on first use, because `python -m jaxdiff doctor` runs this file too and has to
# work where importing JAX crashes.

import importlib as _importlib
import sys as _sys
import threading as _threading
import typing as _typing

__version__ = "0.2.0"

# Each export and the module that has it. A public submodule is its own home.
_HOMES = {
    "Finding": "_core",
    "GradientError": "_explain",
    "PlacementError": "_placement",
    "Plan": "_plan",
    "Report": "_core",
    "angle_between": "_norms",
    "cdist": "_norms",
    "check_placement": "_placement",
    "clip_norm": "_norms",
    "cosine_similarity": "_norms",
    "custom_vjp": "_rule",
    "divide": "_norms",
    "explain": "_explain",
    "jit": "_placement",
    "linalg": "linalg",
    "masked": "masked",
    "max_abs": "_norms",
    "norm": "_norms",
    "normalize": "_norms",
    "optimize": "optimize",
    "plan": "_plan",
    "safe": "_safe",
    "squared_norm": "_norms",
    "testing": "testing",
    "to_device": "_placement",
    "watch": "_explain",
}

if _typing.TYPE_CHECKING:
    from jaxdiff import linalg as linalg
    from jaxdiff import masked as masked
    from jaxdiff import optimize as optimize
    from jaxdiff import testing as testing
    from jaxdiff._core import Finding as Finding
    from jaxdiff._core import Report as Report
    from jaxdiff._explain import GradientError as GradientError
    from jaxdiff._explain import explain as explain
    from jaxdiff._explain import watch as watch
    from jaxdiff._norms import angle_between as angle_between
    from jaxdiff._norms import cdist as cdist
    from jaxdiff._norms import clip_norm as clip_norm
    from jaxdiff._norms import cosine_similarity as cosine_similarity
    from jaxdiff._norms import divide as divide
    from jaxdiff._norms import max_abs as max_abs
    from jaxdiff._norms import norm as norm
    from jaxdiff._norms import normalize as normalize
    from jaxdiff._norms import squared_norm as squared_norm
    from jaxdiff._placement import PlacementError as PlacementError
    from jaxdiff._placement import check_placement as check_placement
    from jaxdiff._placement import jit as jit
    from jaxdiff._placement import to_device as to_device
    from jaxdiff._plan import Plan as Plan
    from jaxdiff._plan import plan as plan
    from jaxdiff._rule import custom_vjp as custom_vjp
    from jaxdiff._safe import safe as safe
else:
    # Hidden from type checkers, to which a `__getattr__` would make every misspelt name valid.
    __all__ = sorted(_HOMES)

    # Python's own locks raise when two threads enter one package by different submodules.
    _LOCK = _threading.RLock()

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _LOCK:
            home = _importlib.import_module(f"{__name__}.{_HOMES[name]}")
        globals()[name] = home if _HOMES[name] == name else getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})

    # Where JAX has proved importable, add our key to its caches before any of them is warm.
    if _sys.modules.get("jax") is not None:
        _importlib.import_module(f"{__name__}._trace_key")
