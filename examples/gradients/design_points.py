"""Place 30 design points so that the bootstrap interval for a slope is narrow.

The noise grows with x, so the textbook answer, half of the points at each end, is not the best.
"""

import jax
import jax.numpy as jnp
import optax

import jboot


def slope(data):
    x, y = (column - column.mean() for column in data)
    return jnp.sum(x * y) / jnp.sum(x * x)


def mean_width(x, seed, runs=32):
    def width(key):
        for_noise, for_bootstrap = jax.random.split(key)
        y = x + (0.1 + 3 * x**4) * jax.random.normal(for_noise, x.shape)
        low, high = jboot.bootstrap(for_bootstrap, slope, (x, y), 200).interval(0.9, "percentile")
        return high - low

    return jboot.simulate(seed, width, runs).mean()


designs = {"even": jnp.linspace(0, 1, 30), "both ends": jnp.repeat(jnp.array([0.0, 1.0]), 15)}
x, optimiser, gradient = designs["even"], optax.adam(0.02), jax.jit(jax.grad(mean_width))
moments = optimiser.init(x)
for seed in range(150):
    updates, moments = optimiser.update(gradient(x, seed), moments)
    x = jnp.clip(optax.apply_updates(x, updates), 0, 1)

print("learned points:", jnp.sort(x).round(2))
for name, points in (designs | {"learned": x}).items():
    print(f"{name:10} mean width of the 90% interval: {mean_width(points, 999, 500):.3f}")
