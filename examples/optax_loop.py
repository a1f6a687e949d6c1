"""An ordinary optax loop that samples. The two marked statements are all that changed.

python -m examples.optax_loop
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsample.interop.optax import metropolis

y = np.random.default_rng(0).normal(2, 1, 100)


def loss_fn(params):
    return jnp.mean((params - y) ** 2) / 2


optimizer = optax.adam(0.05, b1=0)
optimizer = metropolis(
    jax.random.key(0), optimizer, inverse_temperature=len(y), noise_scale=0.1
)  # 1


@jax.jit
def train_step(params, state):
    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, state = optimizer.update(grads, state, params, value=loss, value_fn=loss_fn)  # 2
    return optax.apply_updates(params, updates), state


params = jnp.zeros(())
state, history = optimizer.init(params), []
for _ in range(10_000):
    params, state = train_step(params, state)
    history.append(float(params))

print(f"Sampled: {np.mean(history[2000:]):.2f} ± {np.std(history[2000:]):.3f}")
print(f"True: {y.mean():.2f} ± {len(y) ** -0.5:.3f}")
