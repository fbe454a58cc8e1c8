"""What `safe` costs around a solver and a simulator. It needs the extra `libraries`."""

import diffrax
import jax
import jax.numpy as jnp
import mujoco
import optimistix
from mujoco import mjx
from safe import costs, normal
from timing import machine


def ball_joint(unroll):
    geom = '<geom type="box" size=".1 .2 .3" contype="0" conaffinity="0"/>'
    xml = f'<mujoco><worldbody><body><joint type="ball"/>{geom}</body></worldbody></mujoco>'
    model = mjx.put_model(mujoco.MjModel.from_xml_string(xml))

    def loss(spin):
        data = mjx.make_data(model).replace(qvel=spin)
        if unroll:
            for _ in range(3):
                data = mjx.step(model, data)
        else:
            data = jax.lax.scan(lambda data, _: (mjx.step(model, data), None), data, length=3)[0]
        return data.qpos.sum() + data.qvel.sum()

    return loss


def fall(start):
    field = diffrax.ODETerm(lambda t, v, _: 1 - jnp.linalg.norm(v) * v)
    control = diffrax.PIDController(1e-5, 1e-5)
    solution = diffrax.diffeqsolve(
        field, diffrax.Tsit5(), 0, 3, 0.1, start, stepsize_controller=control
    )
    return solution.ys.sum()


def root(p):
    def residual(y, p):
        return y**3 + y - jnp.where(p > 0, jnp.sqrt(p), 0)

    solver = optimistix.Newton(1e-5, 1e-5)
    return optimistix.root_find(residual, solver, jnp.ones_like(p), args=p).value.sum()


# The inputs are regular, so that plain JAX is right too.
CASES = {
    "MJX, three steps of a ball joint": (ball_joint(True), None, lambda: (normal(3),)),
    "The same in a `scan`": (ball_joint(False), None, lambda: (normal(3),)),
    "Diffrax, drag in the default adjoint": (fall, None, lambda: (normal(3),)),
    "Optimistix, a guarded root": (root, None, lambda: (abs(normal(100)),)),
}

if __name__ == "__main__":
    print(machine())
    costs(CASES, rounds=1)
