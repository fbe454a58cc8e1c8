"""Times `jd.explain` beside compiling and running the gradient once, and compares their memory.

python benchmarks/explain.py
python benchmarks/explain.py libraries  # Those of them that are installed.

Each measurement is a new process, since a user's first call has no compiled code to reuse.
"""

import functools
import importlib.util
import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, print_header, print_row

import jaxdiff as jd
from jaxdiff._explain import remedy

STEPS, FAULT = 10_000, 9_990


def recurrence(batch: int, width: int, discarded: bool):
    """A recurrent network that meets the root of a negative number near its last step."""
    rng = np.random.default_rng(0)
    params = {
        "w": rng.normal(size=(width, width)).astype(np.float32) / width,
        "u": np.ones(width, np.float32),
    }
    xs = rng.uniform(1, 2, (STEPS, batch, 1)).astype(np.float32)
    xs[FAULT, -1] = -1

    @jax.jit
    def loss(params, xs):
        def step(h, x):
            drive = jnp.sqrt(x * params["u"])
            if discarded:
                drive = jnp.where(x > 0, drive, 0)
            h = jnp.tanh(h @ params["w"] + drive)
            return h, jnp.sum(h * h)

        return jax.lax.scan(step, jnp.zeros((batch, width)), xs)[1].mean()

    return loss, jax.device_put((params, xs))


CASES = {
    "4 units, NaN value": (1, 4, False),
    "4 units, discarded NaN": (1, 4, True),
    "32 × 64 units, NaN value": (32, 64, False),
    "32 × 64 units, discarded NaN": (32, 64, True),
}


def peak_megabytes() -> float:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(case: str, tool: str) -> None:
    loss, args = recurrence(*CASES[case])
    explain = jd.explain(loss)
    jax.jit(lambda x: x + 1)(0.0).block_until_ready()  # Starts the compiler.
    before, start, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    if tool == "gradient":
        jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(*args))
    else:
        finding = explain(*args).findings[0]
        assert (finding.operation, finding.iteration) == ("sqrt", (FAULT,)), finding
    spent = time.perf_counter() - start, time.process_time() - cpu
    print(json.dumps([*spent, peak_megabytes(), peak_megabytes() - before]))


def in_new_process(case: str, tool: str) -> np.ndarray:
    output = subprocess.check_output([sys.executable, __file__, case, tool])
    return np.array(json.loads(output.splitlines()[-1]))


def main() -> None:
    print(machine())
    print_header(
        f"{STEPS:,}-step scan",
        "Gradient, s",
        "explain ×",
        "In CPU time ×",
        "Gradient's added memory, MB",
        "explain's added memory ×",
        "Whole process ×",
    )
    for case in CASES:
        gradient, explain = (in_new_process(case, tool) for tool in ("gradient", "explain"))
        wall, cpu, whole, added = (f"{x:.1f}" for x in explain / gradient)
        print_row([case, f"{gradient[0]:.2f}", wall, cpu, f"{gradient[3]:.0f}", added, whole])


def nested(depth: int):
    if not depth:
        return lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()
    return lambda x: jax.lax.cond(x[1] > 0, nested(depth - 1), jnp.sum, x * 1.1)


def branches() -> None:
    print_header("Nested `cond`s", "explain, CPU s")
    for depth in (4, 10, 20, 40):
        jax.clear_caches()
        start = time.process_time()
        assert jd.explain(nested(depth))(jnp.array([-1.0, 4])).findings[0].operation == "sqrt"
        print_row([depth, f"{time.process_time() - start:.2f}"])


def ode(field, first_step):
    import diffrax

    def loss(p):
        term, control = diffrax.ODETerm(field), diffrax.PIDController(1e-5, 1e-5)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 3, first_step, 1.0, p, stepsize_controller=control
        ).ys[0]

    return loss, np.array([2.0, 0.5])


def tank(t, height, p):
    return p[1] - p[0] * jnp.sqrt(height)


def guarded_root():
    import optimistix

    def residual(y, p):
        return y**3 + y - jnp.where(p > 0, jnp.sqrt(p), 0)

    def loss(p):
        solver = optimistix.Newton(1e-5, 1e-5)
        return optimistix.root_find(residual, solver, jnp.ones(2), args=p).value.sum()

    return loss, np.array([-1.0, 2])


def ball(spin):
    import mujoco
    from mujoco import mjx

    body = '<body><joint type="ball"/><geom size=".1" contype="0" conaffinity="0"/></body>'
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
    model = mjx.put_model(model)
    start = mjx.make_data(model)

    def loss(velocity):
        data = start.replace(qvel=velocity)
        data = jax.lax.scan(lambda data, _: (mjx.step(model, data), None), data, length=3)[0]
        return jnp.linalg.norm(data.qpos[1:])

    return loss, np.full(3, spin)


def particles(pair_energy):
    from jax_md import simulate, smap, space

    displacement, shift = space.periodic(5.0)
    start, step = simulate.nve(smap.pair(pair_energy, space.metric(displacement)), shift, 1e-3)

    def loss(positions):
        state = start(jax.random.key(0), positions, kT=0.1)
        return jax.lax.scan(lambda s, _: (step(s), None), state, length=5)[0].position.sum()

    return loss, np.array([[0, 0], [1.1, 0], [0, 1.2]])


# Each has its package, what builds its loss and its argument, and the first finding.
LIBRARIES = {
    "Diffrax, sound": ("diffrax", functools.partial(ode, tank, 0.1), None),
    "Diffrax, a rejected step": ("diffrax", functools.partial(ode, tank, 2.0), "discarded_branch"),
    "Diffrax, 4,096 steps of NaN": (
        "diffrax",
        functools.partial(ode, lambda t, y, p: jnp.log(y - p[0]), 0.1),
        "domain_error",
    ),
    "Optimistix, a guarded root": ("optimistix", guarded_root, "discarded_branch"),
    "MJX, sound": ("mujoco", functools.partial(ball, 1.0), None),
    "MJX, a norm at rest": ("mujoco", functools.partial(ball, 0.0), "norm_at_zero"),
    "jax-md, sound": ("jax_md", functools.partial(particles, lambda r: jnp.exp(-r)), None),
    "jax-md, a guarded potential": (
        "jax_md",
        functools.partial(particles, lambda r: jnp.where(r < 1.5, (1.5 - r) ** 2.5, 0)),
        "discarded_branch",
    ),
}


def measure_library(case: str, tool: str) -> None:
    _, build, kind = LIBRARIES[case]
    loss, x = build()
    x, try_safe, trying = jnp.asarray(x), remedy.try_safe, []

    def timed(*args):
        start = time.process_time()
        result = try_safe(*args)
        trying.append(time.process_time() - start)
        return result

    remedy.try_safe = timed
    jax.jit(lambda x: x + 1)(0.0).block_until_ready()
    start = time.process_time()
    if tool == "gradient":
        jax.jit(jax.value_and_grad(loss)).lower(x).compile()
    else:
        report = jd.explain(loss)(x)
        assert [finding.kind for finding in report.findings[:1]] == [kind] * bool(kind), report
    print(json.dumps([time.process_time() - start, sum(trying)]))


def libraries() -> None:
    print(machine())
    print_header("Program", "Compiling the gradient, CPU s", "explain ×", "Of that, trying safe ×")
    for case, (package, *_) in LIBRARIES.items():
        if importlib.util.find_spec(package) is not None:
            (gradient, _), spent = (in_new_process(case, tool) for tool in ("gradient", "explain"))
            print_row([case, f"{gradient:.1f}", *(f"{x / gradient:.1f}" for x in spent)])


if __name__ == "__main__":
    if sys.argv[1:] == ["libraries"]:
        libraries()
    elif sys.argv[1:]:
        (measure if sys.argv[1] in CASES else measure_library)(*sys.argv[1:])
    else:
        main()
        branches()
