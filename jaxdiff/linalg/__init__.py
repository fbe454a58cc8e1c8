"""Matrix decompositions whose derivatives hold at ties, under padding and at any scale.

All take real or complex matrices with leading batch axes, and work in both modes and inside `scan`.
Factors are thin and come as plain tuples. A NaN or an infinity makes all the factors of its matrix
NaN. A subnormal entry, value or gap counts as 0, on every device.

**Ties.** Values are tied if rounding cannot tell them apart. That is judged for each value, so a
large one does not tie small ones that the matrix determines well. At a tie, `eigh`, `svd` and their
truncated forms give these derivatives:

| The loss uses | `jax.grad` | Forward mode | Second derivatives |
|---|---|---|---|
| No tied value or vector, or only the values' sum | Right | Right | Right if linear in that sum |
| The projector onto the tied vectors, or `u @ vh` | Right | NaN | Right over `jax.grad` |
| A symmetric function of the values | Right | Right | NaN |
| `v * f(w) @ v.T` or `u * s @ vh` | NaN | NaN | NaN |

All are right along a change that keeps the tie, and a gradient is NaN only in the rows and columns
that the tied vectors touch. One value of a tie gets a subgradient. One vector is held still if the
tie is exact, and gives NaN if rounding may hide a gap. The basis of a tie is on purpose not the
axes, since that lets a gradient tell whether the loss splits it.

Near a tie a single vector has a relative error of about `eps` times the largest value over the gap.
The second derivative of a smooth loss squares that ratio, and in float32 is NaN below gaps of about
0.1%.

**Singular matrices.** Forward mode gives NaN along a change that raises the rank, if the result
follows the null vectors. A gradient goes by the loss:

| The loss | Gradient |
|---|---|
| Ignores the null vectors, or sees only their span | Right |
| Has no derivative, as a root or the nuclear norm | The null vectors are held still |
| Rebuilds the matrix: `u * s @ vh`, `u @ p`, a tall `q @ r` | NaN where the null vectors lie |
| Needs small values that trail off into rounding | NaN. Use float64, or a smaller `k`. |

**Half precision** is decomposed in float32, and the derivative is that of the matrix as given. The
loss has few digits, so `eigh`, `svd` and `qr` can give NaN at gaps of up to 1% in float16 and 10%
in bfloat16. The other functions have no such limit.

**On a GPU** memory is in proportion to the input and the result, apart from the k × k overlap of
`align`. Only `qr` of a tall matrix with over 32 columns branches on its data, and so waits for the
host. An SVD uses cuSOLVER's batched Jacobi method up to 32 × 32, and its QR method beyond that.
"""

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
