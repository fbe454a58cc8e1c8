"""A key of JAX's trace caches, with which the placement checker makes a warm `jit` trace again.

It has a module of its own so that `import jaxdiff` can make it at once, and at little cost. Making
it is not thread-safe, and every `jit` that is warm by then traces once more.
"""

import jax

TOKEN = jax.make_user_context(None)
