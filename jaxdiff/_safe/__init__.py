"""`safe`: the same values, with their derivatives repaired.

The function is traced and its calls are inlined. Then, in `api._run`:

1. Passes rewrite the singular points. `limits` expands the code after each in a series until the
   poles cancel, and the entries at the point get the derivatives of that polynomial. `ties` holds
   tied vectors still, and adds the missing term by l'Hôpital's rule.
2. `weights`, `overflows` and `infinities` mark where a zero or an infinity discards.
3. A `Frame` finds the predicates in an evaluation without derivatives (`values`), and a backward
   sweep turns them into the live entries of each value (`masks`). A `Rule` says how they pass
   through each kind of step.
4. A second evaluation stops the derivatives of dead entries wherever a NaN could reach a live one
   (`cuts`). It computes the same values as the first, so XLA merges the two, except that a `scan`
   with a mask after it may run forward up to three times. A `scan` whose body is mostly series
   recomputes them in the backward pass, as `jax.checkpoint` would.

A mask that is too large only leaves a NaN unrepaired. One that is too small gives a finite wrong
number, so a rule that is unsure keeps every entry.
"""

from jaxdiff._safe.api import safe

__all__ = ["safe"]
