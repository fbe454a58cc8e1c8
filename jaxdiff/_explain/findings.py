"""The kinds of gradient fault, and the error that reports them."""

from typing import Any, NamedTuple

from jaxdiff._core.report import Finding, Report, ReportError, Severity

KINDS: dict[str, Severity] = {
    "discarded_branch": "error",
    "norm_at_zero": "error",
    "singular_point": "error",
    "division_by_zero": "error",
    "empty_mask": "error",
    "overflow": "error",
    "underflow": "error",
    "domain_error": "error",
    "tied_eigenvalues": "error",
    "singular_matrix": "error",
    "out_of_range": "error",
    "nonfinite_input": "error",
    "custom_rule": "error",
    "not_converged": "error",
    "failed_check": "error",
    "not_differentiable": "error",
    "nonfinite_result": "error",
    "clamped_index": "warning",
    "norm_overflow": "warning",
    "near_tie": "warning",
    "split_cluster": "warning",
    "coarse_product": "warning",
    "stalled_solver": "warning",
    "point_patch": "warning",
    "wrong_gradient": "warning",
}


class GradientError(ReportError):
    """A value or a gradient is not finite.

    Attributes:
        report: The `Report` with every finding.
        step: From `watch`, how many calls came before the bad one. Otherwise `None`.
        inputs: From `watch`, the `(args, kwargs)` of that call as they were before it.

    Examples:
        >>> try:
        ...     jd.explain(jnp.linalg.norm)(jnp.zeros(3)).throw()
        ... except jd.GradientError as error:
        ...     print(error.report.findings[0].kind)
        norm_at_zero
    """

    def __init__(self, report: Report, step: int | None = None, inputs: Any = None) -> None:
        super().__init__(report)
        self.step, self.inputs = step, inputs

    def __str__(self) -> str:
        if self.step is None:
            return super().__str__()
        paths = ", ".join(dict.fromkeys(f.path for f in self.report.findings if f.path))
        origin = f"It came in with {paths}" if paths else "It did not come in with the arguments"
        if all(f.file is None and f.path is None for f in self.report.findings):
            return f"step {self.step} has a new NaN or infinity in its outputs.\n\n{self.report}"
        return (
            f"step {self.step} has a new NaN or infinity in its outputs. {origin}. The error's "
            f"`inputs` are those of that step, intact.\n\n{self.report}"
        )


class GradientReport(Report):
    """A report that throws `GradientError`."""

    def _error(self) -> GradientError:
        return GradientError(self)


class Cause(NamedTuple):
    """A fault in words."""

    kind: str
    message: str
    hint: str

    def finding(self, **fields: Any) -> Finding:
        return Finding(self.kind, KINDS[self.kind], self.message, self.hint, **fields)
