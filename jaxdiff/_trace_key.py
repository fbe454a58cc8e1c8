"""Our keys in JAX's trace caches, with which a tool makes a warm `jit` trace again.

They have a module of their own so that `import jaxdiff` can make them at once, and at little cost.
Making one is not thread-safe, and every `jit` that is warm by then traces once more.
"""

import jax
import jax.extend  # The tools need it, and on JAX 0.12 it adds keys of its own.

TOKEN = jax.make_user_context(None)  # The placement checker's.
REPAIR = jax.make_user_context(None)  # While `safe` traces, a `_core.inner.Repair`.
