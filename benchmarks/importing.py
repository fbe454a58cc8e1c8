"""What `import jaxdiff` adds to `import jax`, and what the first use of each part adds to that."""

import statistics
import subprocess
import sys

from timing import machine, print_header, print_row

PROGRAM = """
import time, jax
{before}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""


def milliseconds(statement, before=""):
    command = [sys.executable, "-c", PROGRAM.format(before=before, statement=statement)]
    return 1e3 * statistics.median(float(subprocess.check_output(command)) for _ in range(5))


if __name__ == "__main__":
    print(machine())
    print_header("After `import jax`", "ms")
    print_row(["`import jaxdiff`", f"{milliseconds('import jaxdiff'):.0f}"])
    for name in ("safe", "optimize"):
        added = milliseconds(f"jd.{name}", "import jaxdiff as jd")
        print_row([f"Then `jd.{name}`", f"{added:.0f}"])
