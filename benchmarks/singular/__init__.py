"""Textbook formulas at singular points where their derivatives exist, and an oracle for them."""

from . import guards, infinities, kinks, norms, rotations, ties
from .case import Case

CASES = {
    name: case
    for module in (guards, norms, rotations, kinks, infinities, ties)
    for name, case in vars(module).items()
    if isinstance(case, Case)
}
