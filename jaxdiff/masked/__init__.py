"""Operations on the entries that count. The others affect no value and no derivative."""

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
