"""Integrated squared error of the default smoother beside R's, on the same data.

R needs lokern, KernSmooth, mgcv and jsonlite.
"""

import argparse
import itertools
import shutil

import numpy as np
from curves import CURVES, POINTS, draw, fit_in_r

import jboot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=20, help="data sets per case; a third at n = 2,000")
parser.add_argument("--rscript", default=shutil.which("Rscript"))
options = parser.parse_args()
if not options.rscript:
    parser.exit(1, "missing: R, which runs all four peers\n")

random, ratios = np.random.default_rng(2), {}
for case in itertools.product(CURVES, (100, 400, 2000), (True, False), (False, True)):
    ratios[case] = [
        draw(random, *case) for _ in range(options.runs // (3 if case[1] == 2000 else 1))
    ]
peer_fits = iter(
    fit_in_r(
        options.rscript, "smoothers.R", POINTS, [one for sets in ratios.values() for one in sets]
    )
)
for case, sets in ratios.items():
    fits = [
        next(peer_fits) | {"jboot": jboot.kernel_regression(x, y).predict(POINTS)} for x, y in sets
    ]
    truth = CURVES[case[0]][0](POINTS)
    errors = {
        name: np.nanmean((np.array([fit[name] for fit in fits], float) - truth) ** 2)
        for name in fits[0]
    }
    ours = errors.pop("jboot")
    ratios[case] = [ours / error for error in errors.values()] + [
        ours / np.nanmin(list(errors.values()))
    ]

print(
    "| jboot's error over that of | "
    + " | ".join(errors)
    + " | best peer | worst case | cases over 1.3 |"
)
print("|---|" + "--:|" * (len(errors) + 3))
groups = {name: [name] for name in CURVES} | {"**all**": CURVES}
for label, names in groups.items():
    rows = np.array([row for case, row in ratios.items() if case[0] in names])
    means = " | ".join(f"{value:.2f}" for value in np.exp(np.nanmean(np.log(rows), axis=0)))
    print(
        f"| {label} | {means} | {rows[:, -1].max():.2f} | "
        f"{np.sum(rows[:, -1] > 1.3)} of {len(rows)} |"
    )
