"""Operations on the entries that count. The others affect no value and no derivative.

A mask is True where an entry counts. An integer mask counts its non-zeros, and a float mask is a
`TypeError`, because it could hold weights or additive logits.

`empty` is a reduction's result where nothing counts, and `fill` is the result at a masked position.
Each is a scalar or an array of the result's rank. Neither changes the result's dtype, so a value
that the dtype cannot hold, such as NaN in int32 or -1e9 in float16, is an error. A traced one is
checked by its dtype alone.

A NaN that counts gives NaN, and a NaN gradient except in sums and means. float16 and bfloat16
accumulate in float32. `sum` overflows when a partial sum does, but `mean`, `var` and `std` reach
any result that the dtype can hold, down to an absolute error of about its smallest normal number.

Along an axis that is split over devices, value and gradient exchange the following.

| Op | Communication |
|---|---|
| Reductions and the softmax functions | All-reduces of a few numbers for each vector. |
| `apply` | An all-reduce of the one entry or row that stands in for the masked ones. |
| `segment_mean`, `segment_softmax` | All-reduces of a row for each segment and for every 32 rows. |
| `nonzero`, `compress` | All-reduces of the result, which every device holds: keep `size` small. |
| `take`, `take_along_axis` | An all-reduce of the result. |

Nothing is gathered, unless one mesh axis splits both the indices of a look-up and the axis that
they index. XLA then gathers the indices or, when they are many, the table.
"""

from jaxdiff.masked._apply import apply
from jaxdiff.masked._compress import compress, nonzero
from jaxdiff.masked._indexing import take, take_along_axis
from jaxdiff.masked._moments import mean, std, var
from jaxdiff.masked._reductions import max, min, sum
from jaxdiff.masked._segments import segment_mean, segment_softmax
from jaxdiff.masked._softmax import log_softmax, logsumexp, softmax

__all__ = [
    "apply",
    "compress",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nonzero",
    "segment_mean",
    "segment_softmax",
    "softmax",
    "std",
    "sum",
    "take",
    "take_along_axis",
    "var",
]
