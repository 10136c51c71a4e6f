"""Every way of calling the main functions, then a loop over lengths and the switches of method."""

import time

import jax
import numpy as np
import pandas as pd
from timing import first_and_warm

import jboot
from jboot.sklearn import KernelRegressor, LTSRegressor

random = np.random.default_rng(0)


def draw(n, columns=1):
    x = random.random((n, columns))
    return x, np.sin(5 * x[:, 0]) + 0.3 * random.normal(size=n)


CALLS = {
    "bootstrap": (1, None, lambda x, y: jboot.bootstrap(0, jboot.stats.mean, y).interval().low),
    "lts": (4, LTSRegressor, lambda x, y: jboot.lts(0, x, y).coef[1]),
    "soft_lws": (4, None, lambda x, y: jboot.soft_lws(0, x, y).coef[1]),
    "fit.bootstrap": (4, None, lambda x, y: jboot.lts(0, x, y).bootstrap(0, 200).standard_error[1]),
    "reweighted": (4, None, lambda x, y: jboot.lts(0, x, y).reweighted().band(0, x[:1]).low[0]),
    "lws_loss": (1, None, lambda x, y: jboot.lws_loss(y, temperature=0.1)),
    "kernel_regression": (
        1,
        KernelRegressor,
        lambda x, y: jboot.kernel_regression(x, y).predict(0.5),
    ),
}


def ways(columns, estimator, call):
    x, y = draw(129, columns)
    frame, series = pd.DataFrame(x), pd.Series(y)
    jitted, gradient = jax.jit(call), jax.jit(jax.grad(call, 1))
    batched, many = jax.jit(jax.vmap(call, (None, 0))), y + 0.1 * random.normal(size=(8, len(y)))

    def in_float64():
        with jax.enable_x64(True):
            return call(x, y)

    return {
        "NumPy": lambda: call(x, y),
        "pandas": lambda: call(frame, series),
        "x64": in_float64,
        "jit": lambda: jitted(x, y),
        "jit(grad)": lambda: gradient(x, y),
        "jit(vmap), 8": lambda: batched(x, many),
        "scikit-learn": estimator and (lambda: estimator().fit(x, y).predict(x)),
    }


jax.devices()
for row, (name, entry) in enumerate(CALLS.items()):
    calls = ways(*entry)
    if not row:
        print(
            "| n=129: first s / warm ms | " + " | ".join(calls) + " |\n|---|" + "--:|" * len(calls)
        )
    times = [call and first_and_warm(call) for call in calls.values()]
    print(
        f"| {name} | "
        + " | ".join(f"{t[0]:.1f} / {1e3 * t[1]:.1f}" if t else "" for t in times)
        + " |",
        flush=True,
    )

print("\n| 20 lengths from 40 to 400 | compilations | seconds |\n|---|--:|--:|")
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
for name in ("lts", "kernel_regression", "bootstrap"):
    jax.clear_caches()
    events.clear()
    began = time.perf_counter()
    for n in range(40, 401, 19):
        CALLS[name][2](*draw(n, CALLS[name][0]))
    print(
        f"| {name} | {sum('backend_compile' in event for event in events)} | "
        f"{time.perf_counter() - began:.1f} |",
        flush=True,
    )

SWITCHES = (64, 192, 256, 768, 1024, 2048, 32768)
print(
    "\n| warm cost per row, n + 1 over n | "
    + " | ".join(map(str, SWITCHES))
    + " |\n|---|"
    + "--:|" * len(SWITCHES)
)
for name in ("lts", "kernel_regression"):
    columns, _, call = CALLS[name]
    ratios = []
    for n in SWITCHES:
        x, y = draw(n + 1, columns)
        below, above = (first_and_warm(lambda m=m: call(x[:m], y[:m]))[1] / m for m in (n, n + 1))  # noqa: B023
        ratios.append(f"{above / below:.2f}")
    print(f"| {name} | " + " | ".join(ratios) + " |", flush=True)
