"""The rules and the advice, on descriptions of machines that the tests cannot build."""

import sys
import tomllib

import pytest

from jaxdiff._doctor import examine, installation
from jaxdiff._doctor.advice import advice_for, reinstall
from jaxdiff._doctor.cards import Card, read_cards
from jaxdiff._doctor.child import Run
from jaxdiff._doctor.compatibility import SUPPORTED, package_problems
from jaxdiff._doctor.diagnosis import Backend
from jaxdiff._doctor.failures import early_end
from jaxdiff._doctor.fallback import missing_gpu, start_problems
from jaxdiff._doctor.installation import Installation, read_installation
from tests.doctor.sandbox import ROOT

CPU, CUDA = Backend("cpu", ["cpu"], {}), Backend("cuda", ["NVIDIA H100"], {})
K80, V100 = Card("Tesla K80", (3, 7)), Card("Tesla V100-SXM2-16GB", (7, 0))
T4, B200 = Card("Tesla T4", (7, 5)), Card("NVIDIA B200", (10, 0))
TO_CUDA_12 = 'pip uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install "jax[cuda12]'


def machine(*plugins, packages=(), **facts):
    versions = {"jax": "0.11.2", "jaxlib": "0.11.2"}
    versions |= {f"jax-cuda{n}-{half}": "0.11.2" for n in plugins for half in ("plugin", "pjrt")}
    return Installation(versions | dict(packages), minimum_jaxlib="0.11.1", **facts)


def logged(text=None, fatal=True):
    event = {"event": "complaint", "text": text, "fatal": fatal, "backend": ""}
    return Run([event] if text else [], "", 0)


def test_supported_range_is_the_one_that_pip_enforces():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert {f"jax{SUPPORTED}", f"jaxlib{SUPPORTED}"} <= set(project["dependencies"])


def test_reading_metadata(sandbox, monkeypatch):
    sandbox.package("jax", "0.11.2", 'jaxlib>=9; extra == "ci"', "jaxlib<=0.11.2,>=0.11.1")
    sandbox.package("JAX_cuda13.Plugin", "0.11.0")
    sandbox.package("unrelated", "1.0")
    sandbox.write("jaxlib-0.1.dist-info/RECORD")
    sandbox.write("numpy-0.1.dist-info/METADATA").write_bytes(b"\xff\xfe")
    driver = sandbox.write(
        "driver", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.10  Tue"
    )
    monkeypatch.setattr(installation, "_DRIVER_FILE", driver)
    monkeypatch.setattr(sys, "path", [str(sandbox.path)])
    found = read_installation()
    assert found.packages == {"jax": "0.11.2", "jax-cuda13-plugin": "0.11.0"}
    assert (found.minimum_jaxlib, found.driver, found.shadows) == ("0.11.1", "570.86.10", {})


@pytest.mark.parametrize(
    "found",
    [
        machine(),
        machine(packages={"jaxlib": "0.11.1"}),
        machine(packages={"nvidia-cudnn-cu12": "9.1", "nvidia-cudnn-cu13": "9.1"}),
        machine(12, packages={"jaxlib": "0.11.2.dev20260101+local", "nvidia-cudnn-cu12": "9.1"}),
        machine(13, packages={"nvidia-cublas": "13.1", "nvidia-cufft": "12.0"}),
        machine(12, cards=[V100, B200], driver="580.95.05"),
        machine(13, cards=[T4, B200]),
        machine(13, cards=[V100, T4], environment={"CUDA_VISIBLE_DEVICES": "0"}),
    ],
)
def test_packages_that_fit(found):
    assert list(package_problems(found)) == []


@pytest.mark.parametrize(
    ("found", "verdict", "message", "hint"),
    [
        (
            machine(packages={"jax": "0.13.0", "jaxlib": "0.13.0"}),
            "error unsupported_version",
            "jax 0.13.0 and jaxlib 0.13.0",
            f'"jax{SUPPORTED}"',
        ),
        (
            machine(packages={"jaxlib": "0.12.0"}),
            "error version_mismatch",
            "jaxlib 0.12.0 is newer than jax 0.11.2",
            '"jaxlib==0.11.2"',
        ),
        (
            machine(packages={"jaxlib": "0.11.0"}),
            "error version_mismatch",
            "needs 0.11.1 or later",
            '"jaxlib==0.11.2"',
        ),
        (
            machine(12, packages={"jax-cuda12-pjrt": "0.11.2.1"}),
            "error version_mismatch",
            "jax-cuda12-pjrt is 0.11.2.1",
            "jax-cuda12-pjrt==0.11.2",
        ),
        (
            machine(packages={"jax-cuda13-pjrt": "0.11.2"}),
            "error version_mismatch",
            "jax-cuda13-plugin is missing",
            "jax-cuda13-plugin==0.11.2",
        ),
        (
            machine(12, 13, cards=[T4, B200]),
            "error cuda_conflict",
            "CUDA 12 and 13",
            "pip uninstall jax-cuda12-pjrt jax-cuda12-plugin &&",
        ),
        (
            machine(12, 13, driver="570.86.10", cards=[T4]),
            "error cuda_conflict",
            "CUDA 12 and 13",
            "pip uninstall jax-cuda13-pjrt jax-cuda13-plugin &&",
        ),
        (
            machine(12, 13, driver="580.95.05", cards=[V100]),
            "error cuda_conflict",
            "CUDA 12 and 13",
            "pip uninstall jax-cuda13-pjrt jax-cuda13-plugin &&",
        ),
        (
            machine(13, cards=[V100, V100]),
            "error unsupported_gpu",
            "7.5 or later, so it cannot use the Tesla V100-SXM2-16GB (7.0).",
            TO_CUDA_12,
        ),
        (machine(13, cards=[T4, V100]), "warning unsupported_gpu", "V100", TO_CUDA_12),
        (machine(13, cards=[K80, T4]), "warning unsupported_gpu", "K80", "CUDA_VISIBLE_DEVICES"),
        (machine(12, cards=[K80]), "error unsupported_gpu", "5.2", "JAX_PLATFORMS=cpu"),
        (
            machine(13, cards=[V100], environment={"JAX_PLATFORMS": "cpu"}),
            "warning unsupported_gpu",
            "V100",
            TO_CUDA_12,
        ),
        (
            machine(12, packages={"nvidia-cudnn-cu13": "9.1", "nvidia-cublas": "13.1"}),
            "warning cuda_conflict",
            "nvidia-cublas, nvidia-cudnn-cu13",
            '--force-reinstall "jax[cuda12]==0.11.2"',
        ),
    ],
)
def test_packages_that_do_not_fit(found, verdict, message, hint):
    (problem,) = package_problems(found)
    assert f"{problem.severity} {problem.kind}" == verdict
    assert message in problem.message
    assert hint in problem.hint


def test_a_failure_on_an_old_card_never_leads_back_to_cuda_13():
    found = machine(13, cards=[V100, T4], environment={"CUDA_VISIBLE_DEVICES": "1"})
    assert TO_CUDA_12 in advice_for("ptxas fatal: Value 'sm_70' is not defined", found)
    assert "jax[cuda12]" in reinstall(found)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize(
    ("script", "cards"),
    [
        ("echo 'Tesla V100-SXM2-16GB, 7.0'; echo 'NVIDIA B200, 10.0'", [V100, B200]),
        ("echo 'Unknown, [N/A]'; echo 'Tesla T4, 7.5'", [T4]),
        ("""echo 'Field "compute_cap" is not a valid field to query.'; exit 2""", []),
        ("exec /bin/sleep 600", []),
        (None, []),
    ],
)
def test_reading_cards(script, cards, sandbox, monkeypatch):
    if script:
        sandbox.write("nvidia-smi", "#!/bin/sh", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(sandbox.path))
    assert read_cards(60 if cards else 0.2) == cards


def test_the_cards_reach_the_diagnosis(monkeypatch):
    monkeypatch.setattr(examine, "read_installation", lambda: machine(13, sees_gpu=True))
    monkeypatch.setattr(examine, "read_cards", lambda timeout: [V100])
    monkeypatch.setattr(examine, "run_probe", lambda timeout: logged())
    assert examine.diagnose(require_gpu=False, timeout=1).findings[0].kind == "unsupported_gpu"


def test_fixes_agree_when_jaxlib_is_the_odd_one_out():
    problems = list(package_problems(machine(13, packages={"jaxlib": "0.12.0"})))
    assert len(problems) == 2
    assert {p.hint for p in problems} == {'Run: pip install "jax[cuda13]==0.11.2" "jaxlib==0.11.2"'}


@pytest.mark.parametrize(
    ("found", "error", "severity", "hint"),
    [
        (machine(sees_gpu=True, cards=[T4]), None, "warning", "jax[cuda13]"),
        (machine(sees_gpu=True, cards=[K80, T4]), None, "warning", "jax[cuda13]"),
        (machine(sees_gpu=True, cards=[T4, V100]), None, "warning", "jax[cuda12]"),
        (machine(sees_gpu=True, driver="580.95.05"), None, "warning", "jax[cuda12]"),
        (machine(13, sees_gpu=True, driver="550.54", cards=[V100]), "no", "error", "Use CUDA 12"),
        (machine(sees_gpu=True, driver="550.54", cards=[T4]), None, "warning", "jax[cuda12]"),
        (machine(environment={"JAX_PLATFORMS": "cuda,cpu"}), None, "error", "jax[cuda12]"),
        (machine(13), None, "error", "--gpus all"),
        (machine(13, sees_gpu=True, driver="550.54"), "cuInit failed", "error", "580 or later"),
        (machine(12, sees_gpu=True), "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "error", "Reboot"),
        (
            machine(12, sees_gpu=True, environment={"LD_LIBRARY_PATH": "/opt/cuda"}),
            "Unable to load cuSPARSE.",
            "error",
            "without LD_LIBRARY_PATH",
        ),
        (
            machine(12, sees_gpu=True, environment={"CUDA_VISIBLE_DEVICES": "7"}),
            "CUDA_ERROR_NO_DEVICE",
            "error",
            "CUDA_VISIBLE_DEVICES, which is '7'",
        ),
    ],
)
def test_fallback(found, error, severity, hint):
    (problem,) = start_problems(logged(error), [CPU], found)
    assert (problem.kind, problem.severity, problem.detail) == ("cpu_fallback", severity, error)
    assert hint in problem.hint


@pytest.mark.parametrize(
    ("name", "value"),
    [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", ""), ("CUDA_VISIBLE_DEVICES", "-1")],
)
def test_choosing_the_cpu_is_an_error_only_if_a_gpu_is_required(name, value):
    found = machine(13, sees_gpu=True, environment={name: value})
    assert list(start_problems(logged(), [CPU], found)) == []
    assert [p.severity for p in start_problems(logged("no device"), [CPU], found)] == ["warning"]
    (problem,) = missing_gpu(logged(), [CPU], found)
    assert problem.hint.startswith(f"Unset {name}")


@pytest.mark.parametrize(
    ("name", "value"), [("JAX_PLATFORMS", "cuda"), ("JAX_PLATFORM_NAME", "gpu")]
)
def test_asking_for_cuda_without_it(name, value):
    step = {"event": "step", "stage": "start", "subject": "", "backend": ""}
    run = Run([step, {"event": "raised", "text": "AssertionError"}], "", 0)
    problem = early_end(run, machine(environment={name: value}), 60)
    assert problem.kind == "backend_failed"
    assert 'pip install "jax[cuda12]' in problem.hint
    assert f"{name} is {value!r}. Unset it" in problem.hint


def test_a_working_gpu_keeps_its_plugins_warning():
    found = machine(13, sees_gpu=True)
    assert list(start_problems(logged(), [CUDA, CPU], found)) == []
    (problem,) = start_problems(logged("cuBLAS is old", fatal=False), [CUDA, CPU], found)
    assert (problem.severity, problem.detail) == ("warning", "cuBLAS is old")


def test_a_required_gpu_must_be_the_default():
    assert list(missing_gpu(logged(), [CUDA, CPU], machine(13))) == []
    (problem,) = missing_gpu(logged(), [CPU, CUDA], machine(13))
    assert "first in JAX_PLATFORMS" in problem.hint


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        ("ValueError: invalid truth value 'maybe' for environment 'JAX_ENABLE_X64'", "or unset"),
        ("ModuleNotFoundError: No module named 'jaxlib'", "pip install"),
        ("crashed with SIGILL", "instructions that the CPU lacks"),
    ],
)
def test_advice(error, hint):
    assert hint in advice_for(error, machine(environment={"JAX_ENABLE_X64": "maybe"}))
