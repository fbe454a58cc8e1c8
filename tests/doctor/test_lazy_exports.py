"""`import jaxdiff` loads nothing that can crash, and its exports still behave as ordinary ones."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import jaxdiff as jd
from tests.doctor.sandbox import ROOT


def run(program):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(program)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_the_command_imports_neither_jax_nor_numpy():
    run("""
        import sys, jaxdiff, jaxdiff.__main__
        assert [name for name in dir(jaxdiff) if name[0] != "_"] == jaxdiff.__all__
        assert not {"jax", "jaxlib", "numpy"} & set(sys.modules)
    """)


@pytest.mark.heavy
def test_loading_every_part_starts_no_backend():
    run("""
        import jax
        from jaxdiff import *
        jax.config.update("jax_num_cpu_devices", 3)  # Raises if a backend is running.
        assert jax.device_count("cpu") == 3
    """)


def test_type_checkers_see_the_same_exports():
    tree = ast.parse(Path(jd.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    homes = {
        alias.asname: node.module.partition(".")[2] or alias.name
        for node in imports
        for alias in node.names
    }
    assert homes == jd._HOMES


def test_star_import_and_unknown_names():
    namespace = {}
    exec("from jaxdiff import *", namespace)
    assert set(namespace) - {"__builtins__"} == set(jd.__all__)
    assert namespace["masked"] is sys.modules["jaxdiff.masked"]
    with pytest.raises(AttributeError, match="module 'jaxdiff' has no attribute 'nrom'"):
        _ = jd.nrom


@pytest.mark.heavy
def test_first_use_in_the_middle_of_a_trace():
    run("""
        import sys
        import jaxdiff as jd
        import jax, jax.numpy as jnp, numpy as np

        def loss(x):
            def body(total, _):
                for name in jd.__all__:
                    getattr(jd, name)
                return total + jd.jit(jd.norm)(x), None
            return jax.lax.scan(body, 0.0, length=2)[0]

        assert "jaxdiff._placement" not in sys.modules
        step, x = jax.jit(jax.grad(loss)), jnp.array([3.0, 4.0])
        with jax.checking_leaks():
            for _ in range(2):
                np.testing.assert_allclose(step(x), [1.2, 1.6], rtol=1e-6)

        host = np.ones(2)
        inner = jax.jit(lambda x: x * host)
        inner(x)
        (finding,) = jd.check_placement(lambda x: inner(x))(x).findings
        assert finding.severity == "error" and finding.line
    """)


@pytest.mark.heavy
def test_first_use_from_many_threads():
    run("""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import jaxdiff as jd

        sys.setswitchinterval(1e-4)
        barrier = threading.Barrier(len(jd.__all__))

        def fetch(name):
            barrier.wait()
            return getattr(jd, name)

        with ThreadPoolExecutor(len(jd.__all__)) as pool:
            values = list(pool.map(fetch, jd.__all__))
        assert values == [getattr(jd, name) for name in jd.__all__]
    """)


@pytest.mark.heavy
def test_first_use_keeps_functions_warm_if_jax_was_imported_first():
    run("""
        import jax
        import jaxdiff as jd

        traces = []
        f = jax.jit(lambda: traces.append(1))
        f()
        for name in jd.__all__:
            getattr(jd, name)
        f()
        assert len(traces) == 1
    """)
