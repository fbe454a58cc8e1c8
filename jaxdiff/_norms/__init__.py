"""Norms, normalisation and distances that are right at zero, at ties and at every scale."""

from jaxdiff._norms.distances import angle_between, cdist, cosine_similarity
from jaxdiff._norms.division import divide
from jaxdiff._norms.norms import clip_norm, max_abs, norm, normalize, squared_norm

__all__ = [
    "angle_between",
    "cdist",
    "clip_norm",
    "cosine_similarity",
    "divide",
    "max_abs",
    "norm",
    "normalize",
    "squared_norm",
]
