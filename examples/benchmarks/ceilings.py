"""How near the three inner loops come to this machine's ceilings.

Each loop's least time is the sum of its counted operations at the measured rates: fused vector
arithmetic, matrix products, indexed reads and writes, and bytes moved at cache speed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from timing import first_and_warm

from jboot._core.random import draw_integers
from jboot._robust.problem import Candidates, Problem
from jboot._robust.relaxation import Schedule, anneal
from jboot._robust.weights import RankTable
from jboot.smoothing.kernels import profile
from jboot.smoothing.local import on_a_line

random = np.random.default_rng(0)


def uniform(*shape):
    return jnp.asarray(random.random(shape), np.float32)


def nanoseconds(function, *arguments, per):
    compiled = jax.jit(function)
    # The best of several spells: a ceiling taken while the machine is busy would be too low.
    return 1e9 * min(first_and_warm(lambda: compiled(*arguments))[1] for _ in range(8)) / per


def repeated(step):
    return lambda values, *rest: jax.lax.fori_loop(0, 100, lambda _, v: step(v, *rest), values)


def polynomial(values):
    return jnp.polyval(jnp.linspace(0.001, 0.01, 17), values, unroll=17)


size = 1 << 16
values, rows = uniform(size), jnp.asarray(random.integers(0, 1024, size), np.int32)
rates = {
    "vector": nanoseconds(repeated(polynomial), values, per=100 * size * 32),
    "product": nanoseconds(jnp.matmul, uniform(1024, 1024), uniform(1024, 1024), per=2 * 1024**3),
    "indexed": nanoseconds(
        repeated(lambda v, i: v.at[i].get(mode="promise_in_bounds")), values, rows, per=100 * size
    ),
    "byte": nanoseconds(repeated(lambda v: v + 1), values, per=100 * size * 8),
}
print("ns per operation: " + ", ".join(f"{name} {rate:.4f}" for name, rate in rates.items()))

table = RankTable.from_profile(jnp.ones(128).at[66:].set(0), level_count=1)
problem = Problem(uniform(128, 5), uniform(128, 1), jnp.ones((128, 1)), table)
start = Candidates(uniform(5, 256), jnp.ones((1, 256)), jnp.ones(256))
schedule = Schedule(50, (0.3,), 0.1, 0.0, (1.0,))
keys = jax.random.split(jax.random.key(0), 100 * 256).reshape(100, 256)
loops = {
    # The residual and its weight, written once and read by one product with 21 sums.
    "relaxed step, per row and candidate": (
        {"product": 2 * 21, "vector": 10 + 8, "byte": 8},
        nanoseconds(lambda p, s: anneal(p, s, schedule), problem, start, per=50 * 128 * 256),
    ),
    # Half of a 20-round Threefry block, two 32-bit high products, and the row's read.
    "resampling draw, per row": (
        {"vector": 38 + 26, "indexed": 1, "byte": 60},
        nanoseconds(
            lambda k, v: jax.lax.map(jax.vmap(lambda k: v[draw_integers(k, 1024, 1024)].sum()), k),
            keys,
            values[:1024],
            per=100 * 256 * 1024,
        ),
    ),
    # The kernel, three steps of the recurrence with two sums each, and two smoothers written.
    "kernel sums, per point, bandwidth and cell": (
        {"vector": 8 + 3 * 13, "byte": 72},
        nanoseconds(
            lambda u, m: [
                s.weights for s in on_a_line(u, profile("epanechnikov", u) * m, [1, 3], 0)
            ],
            uniform(192, 16, 32),
            jnp.ones((192, 16, 32)),
            per=192 * 16 * 32,
        ),
    ),
}
print("\n| loop | counted | least (ns) | measured (ns) | reached |\n|---|---|--:|--:|--:|")
for name, (counts, measured) in loops.items():
    least = sum(count * rates[kind] for kind, count in counts.items())
    counted = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"| {name} | {counted} | {least:.2f} | {measured:.2f} | {least / measured:.0%} |")
