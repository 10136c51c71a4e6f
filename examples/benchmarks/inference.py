"""`reweighted()`, `mm` and their inference, beside `lmrob` if Rscript is on the path."""

import shutil
import subprocess

import numpy as np
from timing import first_and_warm

import jboot

LMROB = """
library(robustbase); data <- read.table(file("stdin"))
time_fit <- function() system.time(lmrob(V1 ~ ., data))[["elapsed"]]
cat(min(replicate(if (nrow(data) > 10000) 2 else 10, time_fit())))
"""
SIZES = ((37, 3), (100, 5), (1000, 5), (1000, 15), (10_000, 10), (100_000, 5), (100_000, 15))


def print_row(n, p):
    X, y = (np.asarray(part, float) for part in jboot.datasets.contaminated_regression(0, n, p))
    raw = jboot.lws(0, X, y)
    timings = [first_and_warm(lambda: raw.reweighted().coef)]
    fit = raw.reweighted()
    calls = (
        lambda: fit.bootstrap(0).interval(),
        lambda: fit.test(0, "x1 = x2").p_value,
        lambda: jboot.mm(0, X, y).coef,
    )
    timings += map(first_and_warm, calls)
    cells = [f"{first:.1f} / {1e3 * warm:,.1f}" for first, warm in timings]
    if shutil.which("Rscript"):
        table = "\n".join(" ".join(map(str, values)) for values in np.column_stack([y, X]))
        seconds = float(subprocess.check_output(["Rscript", "-e", LMROB], input=table, text=True))
        cells += [f"{1e3 * seconds:,.0f}", f"{seconds / timings[-1][1]:.1f}"]
    print(f"| {n:,} | {p} | " + " | ".join(cells) + " |", flush=True)


print("| n | p | reweighted() | its bootstrap | test | mm | lmrob | lmrob over mm |")
for size in SIZES:
    print_row(*size)
