"""Skuhrovec, *Bootstrapping Least Weighted Squares*: Tables 1 to 3 and both histograms.

The paper gives neither its regressors nor its noise level. Both are standard normal here.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp

import jboot
from jboot.datasets import contaminated_regression

LEVEL = 0.90
EXAMPLES = {  # contamination, trimming level, and the published rows (estimate, low, high)
    2: (0.20, 0.7, [(1.31, 0.79, 1.84), (1.01, 0.71, 1.43), (1.01, 0.68, 1.40)]),
    3: (0.45, 0.5, [(-0.37, -1.0, 0.25), (0.81, -1.51, 1.63), (0.81, -1.46, 1.91)]),
}
TABLE_3 = {  # (hits, width), clean and contaminated
    "LWS percentile": ((0.986, 0.98), (0.952, 0.74)),
    "LWS BCa": ((0.910, 0.95), (0.908, 0.72)),
    "OLS BCa": ((0.882, 0.41), (0.792, 0.79)),
    "OLS normal": ((0.906, 0.42), (0.796, 0.80)),
    "reweighted LWS": ("-", "-"),
}


def least_squares(data, weights):
    X, y = data
    rows = jnp.column_stack([jnp.ones(len(y)), X])
    weighted = rows.T * weights[None]
    product = functools.partial(jnp.matmul, weighted, precision="highest")
    return jnp.linalg.solve(product(rows), product(y))


def example(number, seed, folder):
    share, t, published = EXAMPLES[number]
    data = contaminated_regression(seed, 100, 3, share, exact=True)
    ols = jboot.bootstrap(1, least_squares, data, 1000, weighted=True)
    lws = jboot.lws(1, *data, jboot.RankWeights(1, 1, t)).bootstrap(1, 1000)
    print(f"\nTable {number - 1} (Example {number}): β₁, 90% interval, {share:.0%} contaminated")
    print(f"{'':12}{'here':>21}{'paper':>24}")
    rows = (("OLS", ols, "normal"), ("LWS (PRC)", lws, "percentile"), ("LWS (BCa)", lws, "bca"))
    for (label, boot, method), paper in zip(rows, published, strict=True):
        here = [values[1] for values in (boot.estimate, *boot.interval(LEVEL, method))]
        print(
            f"{label:12}" + "   ".join("".join(f"{v:7.2f}" for v in row) for row in (here, paper))
        )
    print(lws.second_mode())
    ax = jboot.plot.histogram(lws, 1, LEVEL)
    ax.set_title(f"Figure {number - 1}. Replicates of β₁, {share:.0%} contaminated")
    ax.figure.savefig(folder / f"skuhrovec_{number - 1}.png")


def intervals(key, c, resamples):
    for_data, for_fit, for_bootstrap = jax.random.split(key, 3)
    data = contaminated_regression(for_data, 100, 5, c)
    fit = jboot.lws(for_fit, *data)
    lws = fit.bootstrap(for_bootstrap, resamples)
    ols = jboot.bootstrap(for_bootstrap, least_squares, data, resamples, weighted=True)
    return {
        "LWS percentile": lws.interval(LEVEL, "percentile"),
        "LWS BCa": lws.interval(LEVEL, "bca"),
        "OLS BCa": ols.interval(LEVEL, "bca"),
        "OLS normal": ols.interval(LEVEL, "normal"),
        "reweighted LWS": fit.reweighted().bootstrap(for_bootstrap, resamples).interval(LEVEL),
    }


def table_3(runs, resamples):
    print(f"\nTable 3: coverage and width at nominal 0.90, K = {runs}, B = {resamples}")
    grid = {"c": jnp.array([0.0, 0.2])}  # traced, so both cells share one compilation
    results = jboot.simulate(0, functools.partial(intervals, resamples=resamples), runs, grid=grid)
    table = jboot.performance(grid, 1, interval={m: results[m] for m in TABLE_3}, pooled=True)
    table["paper"] = [TABLE_3[m][c > 0] for m, c in zip(table.component, table.c, strict=True)]
    print(table.round(3).to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="K = 50 and B = 200, not 1,000 each")
    parser.add_argument("--runs", type=int, default=1000, help="K")
    parser.add_argument("--resamples", type=int, default=1000, help="B in Table 3")
    parser.add_argument("--seed", type=int, default=0, help="of the two examples' data")
    parser.add_argument("--figures", type=Path, default=Path("figures"))
    options = parser.parse_args()
    options.figures.mkdir(parents=True, exist_ok=True)
    for number in EXAMPLES:
        example(number, options.seed, options.figures)
    table_3(*((50, 200) if options.quick else (options.runs, options.resamples)))
