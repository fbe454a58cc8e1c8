"""Every planted fault is the first finding, with its line, its kind and its details."""

import jax
import numpy as np
import pytest

import jaxdiff as jd
from tests.explain import planted

# These spend their time compiling a large library function.
SLOW = {
    "complex_norm",
    "exploding_gradient",
    "half_precision",
    "in_checkpoint_jit_and_vmap",
    "indefinite",
    "masked_index",
    "nested_scans",
    "pair_diagonal",
    "patched_below_a_threshold",
    "refused_at_a_dependent_column",
    "refused_at_a_tie",
    "singular_solve",
    "split_eigenvalues",
    "split_singular_values",
    "std",
    "through_convolution_and_pooling",
    "tied_singular_values",
}
REPAIRABLE = ("discarded_branch", "norm_at_zero", "point_patch")
ALSO_REPAIRABLE = ("sigmoid_by_hand", "square_of_root", "tied_singular_values")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in planted.CASES]
)
@pytest.mark.heavy
def test_planted_fault(name):
    case = planted.CASES[name]
    report = jd.explain(case.fun)(*case.args)
    (finding,) = report.findings
    assert (finding.file, finding.line, finding.kind) == (planted.__file__, case.line, case.kind)
    assert finding.source.endswith("# fault")
    assert {field: getattr(finding, field) for field in case.fields} == case.fields
    assert report.ok == (finding.severity == "warning")
    # `safe` cannot help where the value itself is lost.
    repairable = case.kind in REPAIRABLE and name not in ("unit_vector", "force_matching")
    assert ("jaxdiff.safe" in finding.hint) == (repairable or name in ALSO_REPAIRABLE)


def test_the_decoy_is_not_finite_inside():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        planted.decoy(np.ones(3))
    assert jd.explain(lambda x: x.sum() + planted.decoy(x))(np.ones(3)).findings == ()
