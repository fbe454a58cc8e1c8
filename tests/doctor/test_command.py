"""The command, run as a user runs it, on installations that work and that do not."""

import dataclasses
import platform
import re
import sys

import jax
import pytest

from jaxdiff.__main__ import main
from jaxdiff._doctor.diagnosis import Diagnosis
from tests.doctor.sandbox import (
    FAKE_GPU,
    JAXLIB,
    ROOT,
    SEGFAULT,
    SKIP_SELF_TEST,
    needs_cpu_install,
    statuses,
    the,
)

posix = pytest.mark.skipif(sys.platform == "win32", reason="crashes are signals only on POSIX")
PASSED = ["passed"] * 5


@needs_cpu_install
def test_healthy_install_passes_despite_noise_and_strict_settings(sandbox):
    sandbox.plugin("""
        import os, warnings
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        print('{"event": "raised"}')
        os.write(1, b"\\xff" * 1_000_000)
        os.write(2, b"noise")
        warnings.warn("harmless")
    """)
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(sandbox.path / "cache"),
        "JAX_ENABLE_X64": "1",
        "JAX_NUMPY_DTYPE_PROMOTION": "strict",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_TRANSFER_GUARD": "disallow",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
    }
    report = sandbox.doctor(**settings, PYTHONWARNINGS="error", JAX_SERVICE_TOKEN="hunter2")
    assert list(report) == ["ok", "executable", "versions", "environment", "backends", "findings"]
    assert (report["ok"], report["findings"], report["executable"]) == (True, [], sys.executable)
    assert report["versions"]["python"] == platform.python_version()
    assert (report["versions"]["jax"], report["versions"]["jaxlib"]) == (jax.__version__, JAXLIB)
    assert report["environment"].items() >= {**settings, "JAX_SERVICE_TOKEN": "(hidden)"}.items()
    checks = ["nonzero", "gather", "reductions", "gradient", "decomposition"]
    assert report["backends"] == [
        {"name": "cpu", "devices": ["cpu", "cpu"], "checks": dict.fromkeys(checks, "passed")}
    ]
    assert not (sandbox.path / "cache").exists()


@needs_cpu_install
@pytest.mark.heavy
def test_a_gpu_meets_the_requirement(sandbox):
    sandbox.plugin(SKIP_SELF_TEST, FAKE_GPU)
    result = sandbox.run("--require", "gpu")
    assert result.returncode == 0, result.stdout
    assert re.search(r"Backend rocm\n  devices +2 x cpu\n.*Backend cpu", result.stdout, re.DOTALL)
    assert result.stdout.endswith("Found no problems. JAX computes on rocm.\n")


@needs_cpu_install
@pytest.mark.heavy
def test_silent_fallback_is_reported_in_the_plugins_words(sandbox):
    sandbox.package("jax-cuda12-plugin", JAXLIB)
    sandbox.package("jax_cuda12_pjrt", JAXLIB)
    sandbox.plugin(
        SKIP_SELF_TEST,
        "raise RuntimeError('Unable to load cuDNN.') from OSError('no libcudnn.so.9')",
    )
    sandbox.write("jax_plugins/unloadable.py", "raise ImportError('undefined symbol')")
    sandbox.plugin(
        """
        from jax.extend.backend import register_backend_factory
        register_backend_factory("quiet", lambda: 1 / 0)
        """,
        name="quiet",
    )
    report = sandbox.doctor("--require", "gpu", JAX_LOGGING_LEVEL="CRITICAL")
    assert [finding["kind"] for finding in report["findings"]] == ["cpu_fallback", "gpu_required"]
    fallback = the("cpu_fallback", report)
    assert list(fallback) == ["kind", "severity", "message", "hint", "detail"]
    assert fallback["severity"] == "error"
    assert "OSError: no libcudnn.so.9\nRuntimeError: Unable to load cuDNN." in fallback["detail"]
    assert "ImportError: undefined symbol" in fallback["detail"]
    assert "'quiet': division by zero" in fallback["detail"]
    assert "tpu" not in fallback["detail"]
    assert 'pip install "jax[cuda12]' in fallback["hint"]
    assert report["versions"]["jax-cuda12-pjrt"] == JAXLIB


@pytest.mark.parametrize(
    ("source", "outcome", "detail"),
    [
        ("raise ImportError('no symbol')", "raised an exception", "ImportError: no symbol"),
        ("assert 1 == 2", "raised an exception", ":1: assert 1 == 2"),
        ("print('bye'); raise SystemExit(0)", "ended the process with status 0", "bye"),
        pytest.param(SEGFAULT, "crashed with SIGSEGV", 'jax.py", line 1', marks=posix),
        pytest.param("import os; os.abort()", "crashed with SIGABRT", "Aborted", marks=posix),
    ],
)
@pytest.mark.heavy
def test_jax_that_cannot_be_imported(sandbox, source, outcome, detail):
    shadow = sandbox.write("jax.py", source)
    report = sandbox.doctor()
    failure = the("import_failed", report)
    assert not report["ok"]
    assert failure["message"] == f"Importing jax {outcome}."
    assert detail in failure["detail"]
    assert str(shadow) in failure["hint"]
    assert str(shadow) in the("shadowed_package", report)["message"]
    assert (report["versions"]["jaxlib"], report["backends"]) == (JAXLIB, [])


def test_numpy_that_kills_its_importer(sandbox):
    sandbox.write("numpy/__init__.py", "import os; os._exit(7)")
    assert "status 7" in the("import_failed", sandbox.doctor())["message"]


def test_text_survives_a_narrow_terminal_encoding(sandbox):
    sandbox.write("jax.py", "raise OSError('\\u00e9chec')")
    result = sandbox.run("--require", "gpu", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (1, "")
    assert "error [import_failed] Importing jax raised an exception.\n" in result.stdout
    assert "\n      OSError: \\xe9chec\n  Rename " in result.stdout
    assert result.stdout.endswith("Found 2 errors, 1 warning.\n")


@posix
@needs_cpu_install
@pytest.mark.heavy
def test_backend_that_crashes_on_starting_leaves_the_cpu_tested(sandbox):
    sandbox.plugin(
        SKIP_SELF_TEST,
        """
        import os
        from jax.extend.backend import register_backend_factory
        register_backend_factory("rocm", lambda: (os.write(2, b"F no firmware\\n"), os.abort()))
        """,
    )
    report = sandbox.doctor()
    failure = the("backend_failed", report)
    assert failure["message"] == "Starting JAX's backends crashed with SIGABRT."
    assert "F no firmware" in failure["detail"]
    assert "JAX_PLATFORMS=cpu" in failure["hint"]
    assert statuses(report) == {"cpu": PASSED}


def test_unknown_xla_flag(sandbox):
    failure = the("backend_failed", sandbox.doctor(XLA_FLAGS="--xla_bogus", JAX_PLATFORMS="cpu"))
    assert "--xla_bogus" in failure["detail"]
    assert "Remove the flag" in failure["hint"]


@posix
@needs_cpu_install
@pytest.mark.heavy
def test_crash_in_one_backend_keeps_its_results_and_spares_the_next(sandbox):
    sandbox.plugin(
        FAKE_GPU,
        f"""
        from jaxdiff._doctor import selftest
        def run_check(name, device):
            if device.client is gpu and name == "decomposition":
                raise RuntimeError("RESOURCE_EXHAUSTED: 8 bytes")
            if device.client is not gpu and name == "reductions":
                {SEGFAULT}
        selftest.run_check = run_check
        """,
    )
    report = sandbox.doctor()
    assert statuses(report) == {
        "rocm": ["passed", "passed", "passed", "passed", "failed"],
        "cpu": ["passed", "passed", "failed", "not run", "not run"],
    }
    crash, exception = report["findings"]
    assert crash["kind"] == exception["kind"] == "self_test_failed"
    assert crash["message"] == "The reductions check on cpu crashed with SIGSEGV."
    assert exception["detail"] == "RuntimeError: RESOURCE_EXHAUSTED: 8 bytes"
    assert "Memory" in exception["hint"]


@pytest.mark.heavy
def test_crash_on_shutting_down(sandbox):
    sandbox.plugin(SKIP_SELF_TEST, "import atexit, os; atexit.register(os._exit, 3)")
    report = sandbox.doctor(JAX_PLATFORMS="cpu")
    assert the("backend_failed", report)["message"].startswith("Shutting JAX down ended")
    assert statuses(report) == {"cpu": PASSED}


@pytest.mark.heavy
def test_jaxdiff_that_cannot_be_imported(sandbox):
    sandbox.plugin(SKIP_SELF_TEST, "import sys; sys.modules['jaxdiff._norms'] = None")
    failure = the("import_failed", sandbox.doctor(JAX_PLATFORMS="cpu"))
    assert failure["message"] == "Importing jaxdiff raised an exception."


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["doctor", "--require", "tpu"],
        ["doctor", "--js"],
        *(["doctor", "--timeout", text] for text in ("0", "-1", "nan", "inf", "soon")),
    ],
    ids=" ".join,
)
def test_wrong_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: python -m jaxdiff" in capsys.readouterr().err


def test_the_help_lists_every_kind_and_key(capsys):
    sources = "".join(p.read_text("utf-8") for p in (ROOT / "jaxdiff" / "_doctor").glob("*.py"))
    kinds = set(
        re.findall(r'Problem\(\s*"(\w+)"', sources) + re.findall(r'"(\w+_failed)"', sources)
    )
    keys = {"ok", *(field.name for field in dataclasses.fields(Diagnosis))}
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", "--help"])
    assert set(re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE)) == kinds | keys
