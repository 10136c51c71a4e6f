"""The reweighted fit's error, intervals and tests, beside R's `lmrob` if Rscript is on the path.

python examples/studies/reweighted_coverage.py [--runs 500] [--part rows|methods|clusters]
"""

import argparse
import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

import jboot
from jboot.schemes import Cluster, Iid, Linearised, Residual

DATA = ("clean", "t3", "heteroscedastic", "leverage", "4σ", "6σ", "mixture")
IRREGULAR = ("noisy group", "rare levels", "skewed x", "good leverage", "ties")  # for p = 5
LEVEL_COUNTS = (4, 5)  # of the two factors at p = 15
LMROB = """
library(robustbase); a <- commandArgs(TRUE); n <- as.integer(a[2]); p <- as.integer(a[3])
sets <- array(readBin(a[1], "double", file.size(a[1]) / 8), c(p, n, file.size(a[1]) / 8 / n / p))
fit_set <- function(set) tryCatch({
  fit <- suppressWarnings(lmrob(set[1, ] ~ t(set[-1, , drop = FALSE])))
  c(coef(fit), sqrt(diag(vcov(fit))))
}, error = function(e) rep(NaN, 2 * p))
set.seed(1); writeBin(as.vector(apply(sets, 3, fit_set)), a[1])
"""


def draw_data(random, n, p, data):
    """Return X, y and the number of outliers, which come first. All true coefficients are 1."""
    factors = LEVEL_COUNTS if p == 15 else ()
    dummies = [random.permutation(n)[:, None] % k == np.arange(1, k) for k in factors]
    X = np.hstack([random.normal(size=(n, p - 1 - sum(k - 1 for k in factors))), *dummies])
    if data == "noisy group":
        X[:, 0] = np.arange(n) < n // 4
    elif data == "rare levels":
        X[:, 1:] = np.repeat(np.eye(4, 3), [1, 2, 5, n - 8], axis=0)
    elif data == "skewed x":
        X = np.exp(X)
    elif data == "good leverage":
        X[:3, 0] += 10
    elif data == "ties":
        X = X.round()
    mean = 1 + X.sum(axis=1)
    errors = random.standard_t(3, n) if data == "t3" else random.normal(size=n)
    count = {"leverage": n // 10, "4σ": n // 10, "6σ": n // 10, "mixture": n // 5}.get(data, 0)
    if data == "heteroscedastic":
        errors *= np.exp(0.4 * X[:, 0])
    elif data == "noisy group":
        errors *= 1 + 3 * X[:, 0]
    elif data == "ties":
        errors = (0.7 * errors).round()
    elif data == "leverage":
        X[:count, 0] += 10
    elif data == "mixture":
        mean[:count] *= -1
    elif count:
        errors[:count] += int(data[0])
    return X, mean + errors, count


def evaluate_lmrob(data_sets):
    """Format its error, coverage and width, where it converges."""
    n, k = data_sets[0][0].shape
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "sets"
        np.array([np.column_stack([y, X]) for X, y, _ in data_sets]).tofile(path)
        subprocess.run(["Rscript", "-e", LMROB, path, str(n), str(k + 1)], check=True)
        results = np.fromfile(path).reshape(len(data_sets), 2, k + 1)
    coef, error = results[np.isfinite(results).all(axis=(1, 2))].transpose(1, 0, 2)
    margin = stats.t.ppf(0.95, n - k - 1) * error
    coverage = np.mean(abs(coef - 1) <= margin)
    return f"{np.sqrt(np.mean((coef - 1) ** 2)):.3f} | {coverage:.3f} | {2 * margin.mean():.2f}"


def study_rows(options):
    has_peer = shutil.which("Rscript")
    print("| n | p | data | error | coverage | worst | width | size |", end="")
    print(" lmrob: error | coverage | width |" if has_peer else "")
    for n, p, data in itertools.product(options.n, options.p, options.data):
        random = np.random.default_rng([options.seed, n, p, (DATA + IRREGULAR).index(data)])
        data_sets = [draw_data(random, n, p, data) for _ in range(options.runs)]
        contrasts = np.eye(p)[{2: [1], 5: [1, 2], 15: [11, 12, 13, 14]}[p]]  # slopes; or a factor
        results, p_values = [], []
        for run, (X, y, _) in enumerate(data_sets):
            fit = jboot.lws(run, X, y).reweighted()
            results.append([fit.coef, *fit.bootstrap(run).interval(0.9)])
            p_values.append(fit.test(run, contrasts, 1, n_resamples=399).p_value)
        coef, low, high = np.transpose(results, (1, 0, 2))
        coverage = ((low <= 1) & (high >= 1)).mean(axis=0)
        row = (
            f"| {n} | {p} | {data} | {np.sqrt(np.mean((coef - 1) ** 2)):.3f}"
            f" | {coverage.mean():.3f} | {coverage.min():.2f} | {np.mean(high - low):.2f}"
            f" | {np.mean(np.array(p_values) <= 0.05):.3f} |"
        )
        print(row + (f" {evaluate_lmrob(data_sets)} |" if has_peer else ""), flush=True)


def study_methods(options):
    """The other intervals at n = 100 and p = 5, and prediction intervals for good rows."""
    for data in ("clean", "mixture"):
        random, results = np.random.default_rng(options.seed), {}
        for run in range(options.runs):
            fit = jboot.lws(run, *draw_data(random, 100, 5, data)[:2]).reweighted()
            wild = fit.bootstrap(run)
            ends = {name: wild.interval(0.9, name) for name in ("bca", "studentized", "abc")}
            for scheme in (Iid(), Residual(), Linearised()):
                ends[type(scheme).__name__] = fit.bootstrap(run, 400, scheme).interval(0.9)
            X, y, _ = draw_data(random, 100, 5, "clean")
            ends["new rows"] = np.array(fit.prediction_interval(run, X, 0.9)) - y + 1
            for name, (low, high) in ends.items():
                results.setdefault(name, []).append([(low <= 1) & (high >= 1), high - low])
        for name, cells in results.items():
            print(data, name, "{:.3f} / {:.2f}".format(*np.mean(cells, axis=(0, 2))), flush=True)


def list_cluster_designs(n):
    """Yield a name, the labels of each dimension, and the number of treated clusters or None."""
    rows = np.arange(n)
    for count in (4, 10, 30):
        yield f"{count} equal", [rows % count], None
    for count in (10, 30):
        labels = np.where(rows < n // 2, 0, 1 + rows % (count - 1))
        yield f"{count}, one with half of the rows", [labels], None
    for count in (4, 30):
        yield f"{count}, two treated", [rows % count], 2
    yield "two-way, 10 by 12", [rows % 10, rows // 10], None


def study_clusters(options):
    """The errors and x1 have a component for each cluster; x2 has no other, or is a treatment."""
    print("| clusters | intercept | x1 | x2 | size | ols: intercept | x1 | x2 | size |")
    random, n = np.random.default_rng(options.seed), 120
    for name, dimensions, treated_count in list_cluster_designs(n):
        results, scheme = [], Cluster(dimensions)
        for run in range(options.runs):
            shared = sum(random.normal(size=(3, 30))[:, labels] for labels in dimensions)
            x2 = dimensions[0] < treated_count if treated_count else shared[1]
            X = np.column_stack([shared[0] + random.normal(size=n), x2])
            y = shared[2] + random.normal(size=n)
            for fit in (jboot.lws(run, X, y).reweighted(), jboot.ols(X, y)):
                if (boot := fit.bootstrap(run, 500, scheme)).status:  # counted as a miss
                    results.append([False] * 3 + [True])
                    continue
                (low, high), test = boot.interval(), fit.test(run, "x1, x2", scheme=scheme)
                results.append([*((low <= 0) & (high >= 0)), test.p_value <= 0.05])
        cells = " | ".join(f"{value:.3f}" for value in np.reshape(results, (-1, 8)).mean(axis=0))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    studies = {"rows": study_rows, "methods": study_methods, "clusters": study_clusters}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=studies, default="rows")
    parser.add_argument("--n", type=int, nargs="+", default=[30, 100, 1000])
    parser.add_argument("--p", type=int, nargs="+", choices=(2, 5, 15), default=[2, 5, 15])
    parser.add_argument("--data", nargs="+", choices=DATA + IRREGULAR, default=DATA)
    options = parser.parse_args()
    studies[options.part](options)
