"""A JAX function as a MODEL.

neuron-profile run examples/jax_mlp.py:build --batch 32
"""

import jax


def mlp(params, x):
    for number, weight in enumerate(params):
        with jax.named_scope(f"layers/{number}"):
            x = jax.nn.gelu(x @ weight)
    return x


def build(batch=1):
    *keys, last = jax.random.split(jax.random.key(0), 5)
    params = [jax.random.normal(key, (1024, 1024)) / 32 for key in keys]
    return mlp, (params, jax.random.normal(last, (batch, 1024)))
