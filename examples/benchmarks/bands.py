"""Coverage and width of the 95% bands beside mgcv's, and the robust fit beside lowess.

R needs mgcv and jsonlite.
"""

import argparse
import itertools
import shutil

import numpy as np
from curves import CURVES, POINTS, draw, fit_in_r
from statsmodels.nonparametric.smoothers_lowess import lowess

import jboot

AT = np.linspace(0.02, 0.98, 49)
SHAPES = {  # each has a range of about 1
    "line": lambda x: x,
    "growth": lambda x: np.exp(4 * x - 4),
    "sin 6x": lambda x: np.sin(6 * x) / 2,
    "sin 4πx": lambda x: np.sin(4 * np.pi * x) / 2,
    "logistic": lambda x: 1 / (1 + np.exp(10 - 20 * x)),
    "bump": lambda x: np.exp(-100 * (x - 0.5) ** 2),
    "runge": lambda x: 1 / (1 + 50 * (x - 0.35) ** 2),
}
NOISES = (0.1, 0.3, 0.8)
PER_DESIGN, PEER_PER_DESIGN = 15, 3
SPANS = (0.04, 0.07, 0.1, 0.15, 0.25, 0.4, 0.8)


def shapes(x):
    """(points, shapes, 1, 1), to go with axes of noise levels and data sets."""
    return np.transpose([shape(x) for shape in SHAPES.values()])[:, :, None, None]


def band_figures(random, n, runs, rscript):
    """Figures (shapes, noise levels), by name."""
    ours, sets, cases = [], [], (len(SHAPES), len(NOISES))
    for design in range(runs // PER_DESIGN):
        x = np.sort(random.random(n))
        y = shapes(x) + np.array(NOISES)[:, None] * random.normal(size=(n, *cases, PER_DESIGN))
        fit = jboot.kernel_regression(x, y.reshape(n, -1))
        bands = [
            fit.band(design, AT, **how) for how in ({}, {"simultaneous": True}, {"derivative": 1})
        ]
        ours.append(np.reshape(bands, (3, 2, len(AT), *cases, -1)))
        sets += [(x, one) for one in y[..., :PEER_PER_DESIGN].reshape(n, -1).T]
    pointwise, simultaneous, slope = np.concatenate(ours, axis=-1)
    peer = np.reshape(
        fit_in_r(rscript, "bands.R", AT, sets), (-1, *cases, PEER_PER_DESIGN, 2, len(AT))
    )
    peer = peer.transpose(4, 5, 1, 2, 0, 3).reshape(2, len(AT), *cases, -1)

    def hits(ends, derivative=0):
        truth = (shapes(AT + 1e-5) - shapes(AT - 1e-5)) / 2e-5 if derivative else shapes(AT)
        return (ends[0] <= truth) & (truth <= ends[1])

    widths = [np.ptp(ends, axis=0).mean(axis=(0, 3)) for ends in (pointwise, peer)]
    return {
        "mean": hits(pointwise).mean(axis=(0, 3)),
        "worst point": hits(pointwise).mean(axis=3).min(axis=0),
        "simultaneous": hits(simultaneous).all(axis=0).mean(axis=2),
        "slope, mean": hits(slope, 1).mean(axis=(0, 3)),
        "mgcv, mean": hits(peer).mean(axis=(0, 3)),
        "width over mgcv's": widths[0] / widths[1],
    }


def print_bands(sizes, figures):
    """Each figure's mean over a group of cases, and its worst case."""
    names = list(figures[0])
    table = np.array([[one[name] for name in names] for one in figures]).swapaxes(0, 1)
    groups = {f"n = {n:,}": table[:, j] for j, n in enumerate(sizes)}
    groups |= {f"σ = {noise}": table[..., j] for j, noise in enumerate(NOISES)}
    groups |= {name: table[:, :, j] for j, name in enumerate(SHAPES)} | {"**all**": table}
    print("| cases | " + " | ".join(names) + " |\n|---|" + "--:|" * len(names))
    for label, group in groups.items():
        worst = [*(part.min() for part in group[:-1]), group[-1].max()]
        cells = (f"{part.mean():.3f} ({end:.2f})" for part, end in zip(group, worst, strict=True))
        print(f"| {label} | " + " | ".join(cells) + " |")
    missed = [(part < goal).sum() for part, goal in zip(table[:3], (0.93, 0.85, 0.93), strict=True)]
    print("\nCases below 0.93, 0.85 and 0.93:", *missed, "of", table[0].size, flush=True)


def robust_row(random, name, n, runs):
    curve, noise = CURVES[name]
    fits = []
    for run in range(runs):
        x, y = draw(random, name, n, even=run % 2)
        spoiled = (
            y
            + (random.random(n) < 0.1)
            * random.choice([-1, 1, 1], n)
            * random.uniform(6, 20, n)
            * noise
        )
        ours = [jboot.kernel_regression(x, y), jboot.kernel_regression(x, spoiled, robust=True)]
        fits.append(
            [fit.predict(POINTS) for fit in ours]
            + [lowess(spoiled, x, span, xvals=POINTS) for span in SPANS]
        )
    clean, robust, *spans = np.nanmean((np.array(fits) - curve(POINTS)) ** 2, axis=(0, 2))
    return f"{robust / clean:.2f} | {robust / np.nanmin(spans):.2f}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=300)
parser.add_argument("--n", type=int, nargs="+", default=[60, 200, 1000])
parser.add_argument("--rscript", default=shutil.which("Rscript"))
options = parser.parse_args()
if not options.rscript:
    parser.exit(1, "missing: R, which runs mgcv\n")
runs, random = options.runs, np.random.default_rng(3)
print_bands(options.n, [band_figures(random, n, runs, options.rscript) for n in options.n])
print("\n| curve | n | robust error over clean | over lowess at its best span |\n|---|--:|--:|--:|")
for name, n in itertools.product(("sine", "bimodal", "spike", "doppler", "line"), (100, 400)):
    print(f"| {name} | {n} | {robust_row(random, name, n, runs // 10)} |", flush=True)
