"""Norms, normalisation and distances that are right at zero, at ties and at every scale.

The tests compare value and gradient with 60-digit arithmetic, in every float and complex dtype and
over its whole range, and allow 4 ulp. The exceptions are:

- The gradient of `normalize` is a difference, so its error is relative to the terms. It sums the
  cotangent's entries, so these need that much room below the largest number.
- Above order 3 the gradient's error is relative to its largest entry. For complex input it grows
  by up to half an ulp for each order, and second derivatives lose up to one.
- The gradient of `cdist` of many points has an error relative to each pair's term, not to each
  coordinate of it.
- Sums are XLA's own, which can lose tens of ulp over the leading axis of a long array.

On the CPU, a 1-norm, a 2-norm or a complex max-abs is first computed without scaling. Two further
passes follow if any vector in the call is zero or has an extreme scale. Along an axis that is split
over devices, a norm or an angle all-reduces a few numbers for each vector, and gathers nothing.
"""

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
