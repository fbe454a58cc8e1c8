"""Gradients and Hessians at singular points, from plain JAX and from `safe`, against mpmath."""

import argparse
import collections

import numpy as np
from singular import CASES
from singular.compositions import composition
from singular.oracle import expected
from singular.verdicts import MODES, NON_FINITE, RIGHT, TOLERANCE, WRONG, computed, verdict
from timing import machine, print_header, print_row

import jaxdiff as jd

RAISED = "raised"
VERDICTS = (RIGHT, NON_FINITE, WRONG, RAISED)
TOOLS = {"JAX": lambda fun: fun, "`safe`": jd.safe}
UNPROMISED = "Hessians through tied vectors"


def outcomes(case, wrap, options):
    """For each order of derivative, a verdict and what to show if it is not right."""
    wanted = expected(case)[1:]
    try:
        results = computed(case, case.point, wrap, options.dtype, options.modes)[1:]
    except Exception as error:
        return [(RAISED, repr(error)[:300])] * case.order
    return [
        (verdict(got, want), f"got {shown(got)}\n    expected {shown(want)}")
        for got, want in zip(results, wanted, strict=True)
    ]


def shown(x):
    return "[" + " ".join(f"{entry:.6g}" for entry in np.ravel(x).round(10) + 0) + "]"


def main(options):
    cases = [*CASES.values(), *map(composition, range(options.compositions))]
    cases = [case for case in cases if options.filter in f"{case.kind} {case.name}"]
    print(f"{machine()}; {options.dtype}; formulas and compositions: {len(cases)}\n")
    counts = collections.defaultdict(collections.Counter)
    for case in cases:
        for tool in options.tools:
            for order, (result, detail) in enumerate(outcomes(case, TOOLS[tool], options)):
                kind = UNPROMISED if order and case.vectors else case.kind
                counts[kind][tool, result] += 1
                if result == RAISED or (tool != "JAX" and result != RIGHT):
                    what = (
                        "Hessian (not promised)"
                        if kind == UNPROMISED
                        else ("gradient", "Hessian")[order]
                    )
                    print(f"- {case.name}, {what}, {tool}: {result}\n    {detail}", flush=True)
    counts["All"] = sum(counts.values(), collections.Counter())
    columns = [(tool, result) for tool in options.tools for result in VERDICTS]
    columns = [column for column in columns if column[1] != RAISED or counts["All"][column]]
    print_header("Kind", "Derivatives", *map(": ".join, columns))
    for kind, count in counts.items():
        print_row([kind, count.total() // len(options.tools), *(count[c] for c in columns)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="part of a name or of a kind")
    parser.add_argument("-n", "--compositions", type=int, default=60)
    parser.add_argument("--dtype", choices=TOLERANCE, default="float64")
    parser.add_argument(
        "--modes", nargs=2, choices=MODES, default=("fwd", "rev"), help="outer, inner"
    )
    parser.add_argument(
        "--safe-only", dest="tools", action="store_const", const=["`safe`"], default=list(TOOLS)
    )
    main(parser.parse_args())
