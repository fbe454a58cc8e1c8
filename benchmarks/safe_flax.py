"""What `jd.safe` costs on a narrow transformer in Flax NNX, which lags behind the newest JAX."""

import jax.numpy as jnp
from flax import nnx
from safe import costs, transformer_arguments
from timing import machine


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norms[0](x), mask=mask[:, None, None])
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def flax_transformer(blocks, x, mask):
    for layer in blocks:
        x = layer(x, mask)
    return jnp.where(mask, jnp.mean(x * x, -1), 0).sum() / mask.sum()


def flax_arguments():
    return [Block(32, nnx.Rngs(i)) for i in range(2)], *transformer_arguments(8, 64, 32)[1:]


if __name__ == "__main__":
    print(machine())
    costs({"Two blocks of width 32, Flax NNX": (flax_transformer, None, flax_arguments)})
