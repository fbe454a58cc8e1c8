"""The command line: `python -m jaxdiff doctor`."""

import argparse
import io
import math
import signal
import sys
from collections.abc import Sequence

from jaxdiff._doctor import as_json, as_text, diagnose

_REFERENCE = """\
kinds of finding:
  unsupported_version  jax or jaxlib is outside the range that jaxdiff supports
  version_mismatch     jaxlib does not fit jax, or the CUDA plugin does not fit jaxlib
  cuda_conflict        plugins for two CUDA versions, or (a warning) libraries for another
  unsupported_gpu      all cards, or (a warning) some, are too old for the plugin
  shadowed_package     (a warning) something on the path hides jax, jaxlib or NumPy
  import_failed        importing JAX or jaxdiff raised, crashed or hung
  backend_failed       starting or stopping the backends raised, crashed or hung
  cpu_fallback         JAX has only the CPU, despite a plugin or a setting that asks for
                       CUDA, or (a warning) despite an NVIDIA GPU; JAX_PLATFORMS=cpu and
                       a CUDA_VISIBLE_DEVICES that is empty or -1 choose it on purpose
  backend_warning      (a warning) JAX or a plugin logged a complaint on starting
  self_test_failed     a check raised, crashed or hung
  wrong_result         a check disagrees with NumPy
  gpu_required         --require gpu is not met

keys of --json:
  ok           whether no finding is an error
  executable   the path of the Python interpreter
  versions     name to version; python, jaxdiff, jax, jaxlib and numpy are always there,
               null if not installed
  environment  the variables that affect JAX, with "(hidden)" for what may be a secret
  backends     the default first: name, devices (the kind of each) and checks (name to
               "passed", "failed" or "not run")
  findings     errors first: kind, severity, message, hint and detail (the words of
               whatever failed, or null)

Keys, kinds and the names of checks keep their meaning. Later releases may add more, and
may reword message, hint and detail.
"""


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
        description="Check that JAX's packages fit together, and that each backend starts and\n"
        "computes right results. The exit status is 1 after an error, and 2 for a wrong option.",
        epilog=_REFERENCE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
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
