"""Fits the constants of the adaptive smoother by gradient descent, on random curves.

None of the benchmark's curves is among them. The loss is the log of the integrated squared error,
with a penalty where that exceeds the error of the best single bandwidth.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jboot.smoothing.adaptive import Layout, adapt
from jboot.smoothing.bank import Bank
from jboot.smoothing.interpolation import cubic
from jboot.smoothing.local import AVERAGED, Method
from jboot.smoothing.noise import noise_squares
from jboot.smoothing.rows import Sizes
from jboot.smoothing.sample import as_sample
from jboot.tuning.smoothing import TUNING

GRID = np.linspace(0, 1, 2001)
POINTS = (np.arange(200) + 0.5) / 200
SIZES = (100, 400, 100, 2000, 50, 400, 100, 10_000)
DERIVATIVES = (0, 0, 1, 0, 0, 2, 0, 0, 1)
CURVES, REPEATS = 16, 4
METHOD = Method("epanechnikov", AVERAGED)
random = np.random.default_rng(0)


def log_uniform(low, high):
    return np.exp(random.uniform(np.log(low), np.log(high)))


def polynomial(x):
    return np.polynomial.legendre.legval(2 * x - 1, random.normal(size=random.integers(1, 5)))


def stationary(x):
    frequencies = random.standard_t(random.choice([5, 100]), 30) * log_uniform(3, 25)
    return np.cos(np.outer(x, frequencies) + random.uniform(0, 7, 30)).sum(axis=1)


def wave(x):
    phase = 2 * np.pi * log_uniform(0.7, 8) * x + random.uniform(0, 7)
    return np.sin(phase) * np.exp(-random.choice([0, 0, 4]) * random.random() * x)


def peaks(x):
    count = random.integers(1, 4)
    u = (x[:, None] - random.uniform(0.05, 0.95, count)) / log_uniform(0.015, 0.15)
    u = u * random.uniform(0.6, 1.6, count)
    shapes = np.exp(-(u**2) / 2) if random.random() < 0.7 else 1 / (1 + u**2)
    return shapes @ random.uniform(0.4, 1, count)


def bend(x):
    u = x - random.uniform(0.15, 0.85)
    step = np.tanh(u / log_uniform(0.02, 0.25))
    return [step, step, np.maximum(u, 0), np.abs(u) ** random.uniform(0.5, 1), np.sign(u)][
        random.integers(5)
    ]


def steep_end(x):
    return (x + log_uniform(0.02, 0.4)) ** random.uniform(-0.7, 0.6)


def random_curve():
    """Values on GRID, with standard deviation 1 unless they are constant."""
    families = [polynomial, stationary, wave, wave, peaks, peaks, bend, steep_end]
    x = GRID ** log_uniform(0.4, 2.5) if random.random() < 0.25 else GRID
    values = families[random.integers(len(families))](x)
    values = values / (values.std() + 1e-9) * (values.std() > 1e-6)
    if random.random() < 0.35:
        values = values + log_uniform(0.3, 2) * np.sin(log_uniform(0.5, 8) * GRID + random.normal())
    return values[:: random.choice([-1, 1])]


def at(x, curves):
    return np.array([np.interp(x, GRID, curve) for curve in curves]).T


@jax.jit
def lay_out(rows, sizes):
    rows, _ = rows.sorted()
    return Layout.of(rows, *noise_squares(rows, sizes.differences), METHOD.kernel, sizes)


def batch(n, derivative):
    """The layout of one design, scaled points, and the truth there in the rule's units."""
    x = (np.arange(n) + 0.5) / n if random.random() < 0.5 else np.sort(random.random(n))
    curves = np.repeat([random_curve() for _ in range(CURVES)], REPEATS, axis=0)
    levels = np.repeat([log_uniform(0.12, 1.2) for _ in range(CURVES)], REPEATS)
    tilts = np.repeat(random.choice([0, 1], CURVES) * random.uniform(0.5, 1.5, CURVES), REPEATS)
    noise = levels * (1 + tilts * (x[:, None] - 0.5)) * random.normal(size=(n, len(curves)))
    sample, rows, *_ = as_sample(x, at(x, curves) + noise)
    for _ in range(derivative):
        curves = np.gradient(curves, GRID, axis=1) * sample.x_frame.scale
    centre, scale = sample.y_frame
    truth = at(POINTS, curves) - (0 if derivative else centre)
    query, _, _ = sample.query(sample.x_frame.scaled(POINTS[:, None]))
    return lay_out(rows, Sizes.of(n, 1, on_grid=False)), query.points[:, 0], truth / scale, scale


def as_tuning(free):
    """Constants are fitted on a log scale, apart from the powers of n."""
    return jax.tree.map(jnp.exp, free)._replace(growth=free.growth)


def loss(free, method, layout, points, truth, scale):
    if method.derivative:  # the curve's own constants are fitted on the curve alone
        free = jax.lax.stop_gradient(free)._replace(slope_rounds=free.slope_rounds)

    def errors(values):
        fits = cubic(layout.nodes, values.reshape(len(values), -1), points)
        misses = (fits.reshape(len(points), -1, len(scale)) - truth[:, None]) * scale
        return (misses**2).mean(axis=0).reshape(-1, CURVES, REPEATS).mean(axis=2)

    ours = errors(adapt(layout, method, as_tuning(free))[0].columns[:, 0])[0]
    candidates = Bank.of(layout.pyramid, method).fits(layout.cells.mass[:, None] * layout.cells.y)
    excess = jnp.log(ours / errors(candidates).min(axis=0))
    return (excess + 0.7 * jnp.maximum(excess, 0) ** 2).mean()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
steps = parser.parse_args().steps
free = jax.tree.map(jnp.log, TUNING._replace(growth=()))._replace(growth=TUNING.growth)
optimiser = optax.chain(
    optax.clip_by_global_norm(0.5), optax.adam(optax.cosine_decay_schedule(0.02, steps))
)


@jax.jit
def descend(free, state, data):
    value, gradient = jax.value_and_grad(loss)(free, *data)
    update, state = optimiser.update(jax.tree.map(jnp.nan_to_num, gradient), state)
    return optax.apply_updates(free, update), state, value


free = jax.tree.map(np.float32, free)
state, losses = optimiser.init(free), []
for step in range(1, steps + 1):
    derivative = DERIVATIVES[step % len(DERIVATIVES)]
    data = batch(SIZES[step % len(SIZES)], derivative)
    free, state, value = descend(free, state, (Method(METHOD.kernel, AVERAGED, derivative), *data))
    losses.append(value)
    if step % 200 == 0:
        print(f"step {step}: loss {np.mean(losses[-200:]):.3f}", flush=True)
print(jax.tree.map(lambda value: float(f"{value:.3g}"), as_tuning(free)))
