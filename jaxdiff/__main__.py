"""The command line: `python -m jaxdiff doctor`."""

import argparse
import io
import math
import signal
import sys
from collections.abc import Sequence

from jaxdiff._doctor import as_json, as_text, diagnose


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    options = _parser().parse_args(arguments)
    diagnosis = diagnose(require_gpu=options.require == "gpu", timeout=options.timeout)
    print(as_json(diagnosis) if options.json else as_text(diagnosis))
    return 0 if diagnosis.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxdiff", allow_abbrev=False)
    doctor = parser.add_subparsers(dest="command", required=True).add_parser(
        "doctor",
        help="check the JAX installation",
        description="Check that JAX's packages fit together, and that each backend starts and "
        "computes right results. The exit status is 1 if there is an error.",
        allow_abbrev=False,
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.add_argument("--require", choices=["gpu"], help="fail unless JAX computes on a GPU")
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long one step may take before it counts as a hang (default: %(default)g)",
    )
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return seconds


if __name__ == "__main__":
    # Paths and plugins' messages can hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinding, unlike the default action, ends the child process as well.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
