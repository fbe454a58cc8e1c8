"""Matrix decompositions whose derivatives hold at ties, under padding and at any scale."""

from jaxdiff.linalg._eigh import eigh, truncated_eigh
from jaxdiff.linalg._matrix_function import matrix_function
from jaxdiff.linalg._polar import align, polar
from jaxdiff.linalg._qr import qr
from jaxdiff.linalg._subspace import dominant_subspace
from jaxdiff.linalg._svd import low_rank, svd, truncated_svd

__all__ = [
    "align",
    "dominant_subspace",
    "eigh",
    "low_rank",
    "matrix_function",
    "polar",
    "qr",
    "svd",
    "truncated_eigh",
    "truncated_svd",
]
