"""The kinds of placement fault, and the error that reports them."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

from jaxdiff._core.report import Finding, Report, ReportError, Severity

KINDS: dict[str, Severity] = {
    "host_argument": "error",
    "host_constant": "error",
    "host_memory": "error",
    "wrong_device": "error",
    "missing_device": "error",
    "transfer": "error",
    "deleted_buffer": "error",
    "donated_twice": "error",
    "callback": "error",
    "debug_callback": "warning",
}


class PlacementError(ReportError):
    """An array or a computation is not on the device where it belongs.

    Attributes:
        report: The `Report` with every finding.

    Examples:
        >>> try:
        ...     jd.jit(lambda x: x + 1)(np.ones(3))
        ... except jd.PlacementError as error:
        ...     print(error.report.findings[0].path)
        x
    """


class PlacementReport(Report):
    """A report that throws `PlacementError`."""

    def _error(self) -> PlacementError:
        return PlacementError(self)


def finding(kind: str, message: str, hint: str, **place: Any) -> Finding:
    """A finding with the severity of its kind."""
    return Finding(kind, KINDS[kind], message, hint, **place)


def allowed_kinds(allow: str | Iterable[str]) -> frozenset[str]:
    """Validates the `allow` option."""
    if not isinstance(allow, Iterable):
        raise TypeError(
            f"`allow` must list finding kinds, got {allow!r}. Write allow=['host_constant']."
        )
    kinds = [allow] if isinstance(allow, str) else list(allow)
    for kind in kinds:
        if not isinstance(kind, str) or kind not in KINDS:
            close = difflib.get_close_matches(str(kind), KINDS, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"`allow` has the unknown kind {kind!r}.{guess} The kinds are {', '.join(KINDS)}."
            )
    return frozenset(kinds)


def describe(array: Any) -> str:
    """An array's dtype, shape and size, as in `float64[512, 512] (2.0 MB)`."""
    shape = f"[{', '.join(map(str, array.shape))}]"
    dtype = getattr(array, "dtype", "")
    if not hasattr(dtype, "itemsize") or not all(isinstance(n, int) for n in array.shape):
        return f"{dtype}{shape}"
    size = math.prod(array.shape) * dtype.itemsize  # type: ignore[union-attr]
    return f"{dtype}{shape} ({describe_size(size)})"


def describe_size(size: int) -> str:
    """A number of bytes, as in `2.0 MB`."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"
