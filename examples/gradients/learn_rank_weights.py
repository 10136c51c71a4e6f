"""Learn the rank weights that minimise the error under Skuhrovec's contamination model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jboot

N, KNOTS = 60, np.linspace(0, 1, 11)


def profile(logits):
    """Any weights that fall from 1 to 0, linear between the knots."""
    heights = jnp.maximum(1 - jnp.cumsum(jnp.append(0.0, jax.nn.softmax(logits))), 0)
    return jnp.interp(np.arange(N) / (N - 1), KNOTS, heights)


def mean_squared_error(key, rank_weights, runs):
    def error(key):
        X, y = jboot.datasets.contaminated_regression(key, N, 3, 0.2)
        return jnp.mean((jboot.soft_lws(0, X, y, rank_weights, temperature=0.3).coef - 1) ** 2)

    return jboot.simulate(key, error, runs).mean()


optimiser, logits = optax.adam(0.15), jnp.zeros(10).at[7:].set(-3.0)
moments = optimiser.init(logits)
gradient = jax.jit(jax.grad(lambda logits, seed: mean_squared_error(seed, profile(logits), 24)))
for seed in range(60):
    updates, moments = optimiser.update(gradient(logits, seed), moments)
    logits = optax.apply_updates(logits, updates)

held_out = jax.jit(lambda weights: mean_squared_error(999, weights, 500))
paper = jboot.RankWeights(1, 1, 0.7)(np.arange(N) / (N - 1))
print(
    "learned w at x = 0, 0.1, ... 1:",
    np.interp(KNOTS, np.linspace(0, 1, N), profile(logits)).round(2),
)
print(
    f"mean squared error on new data: w(1,1,0.7) {held_out(paper):.4f}, "
    f"learned {held_out(profile(logits)):.4f}"
)
