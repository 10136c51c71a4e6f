"""Kim, *Variable Bandwidth Selection for Kernel Regression*: the simulation and Figures 1 to 6."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jboot
from jboot import bandwidth
from jboot.datasets import KIM_CURVES, kim_curve

N, RESAMPLES, REPLICATIONS = 100, 100, 100


def asymptotic_bandwidth(curve, noise, x):
    """Section 2.1, for the Epanechnikov kernel: ∫K² = 3/5 and K₂ = 1/5. At most 1."""
    curvature = (curve(x + 1e-4) - 2 * curve(x) + curve(x - 1e-4)) / 1e-8
    return (15 * noise**2 / (N * np.maximum(curvature**2, 0.15 * noise**2))) ** 0.2


def study(name):
    curve, noise = KIM_CURVES[name]
    x = kim_curve(0, name, N)[0]
    y = jboot.simulate(1, lambda key: kim_curve(key, name, N)[1], REPLICATIONS).T
    truth = curve(x)
    local = jboot.kernel_regression(x, y, bandwidth.Bootstrap(2, RESAMPLES), degree=0)
    # "Best" presumes the truth: at each x, the bandwidth with the least error over all runs.
    grid = local.selection.grid
    on_grid = np.array([jboot.kernel_regression(x, y, h, degree=0).fitted for h in grid])
    best = ((on_grid - truth[:, None]) ** 2).mean(axis=2).argmin(axis=0)
    fits = {
        "global": jboot.kernel_regression(x, y, bandwidth.CrossValidation(), degree=0).fitted,
        "local": local.fitted,
        "local, B = ∞": jboot.kernel_regression(x, y, bandwidth.Bootstrap(), degree=0).fitted,
        "known truth": on_grid[best, np.arange(N)],
        "Adaptive": jboot.kernel_regression(x, y).fitted,
    }
    widths = {
        "bootstrap (median)": np.median(local.bandwidth_at(x), axis=1),
        "best (known truth)": grid[best],
        "asymptotic": asymptotic_bandwidth(curve, noise, x),
    }
    return x, y, truth, fits, widths


def report(name, truth, fits, widths):
    errors = {label: ((fit - truth[:, None]) ** 2).mean(axis=0) for label, fit in fits.items()}
    print(f"\n{name}: integrated squared error over {REPLICATIONS} replications")
    print(f"{'bandwidth':14}{'mean':>10}{'± s.e.':>10}{'/ global':>10}{'beats global':>14}")
    for label, error in errors.items():
        print(
            f"{label:14}{error.mean():10.5f}{error.std() / REPLICATIONS**0.5:10.5f}"
            f"{error.mean() / errors['global'].mean():10.2f}"
            f"{np.mean(error < errors['global']):14.0%}"
        )
    chosen, best, asymptotic = widths.values()
    claims = {
        "local is closer to the truth than global": errors["local"].mean()
        < errors["global"].mean(),
        "bootstrap h is nearer the best than asymptotic h": np.abs(np.log(chosen / best)).mean()
        < np.abs(np.log(asymptotic / best)).mean(),
        "bootstrap h is a little above asymptotic h": np.median(chosen / asymptotic) > 1,
    }
    print("The paper prints no numbers. Its claims:")
    for claim, holds in claims.items():
        print(f"  {claim}: {'holds' if holds else 'does NOT hold'} here")


def draw(folder, number, title, x, lines, data=None, scale="linear"):
    figure, ax = plt.subplots(layout="constrained")
    if data is not None:
        ax.scatter(x, data, s=8, color="0.6", label="data")
    for label, line in lines.items():
        ax.plot(x, line, label=label)
    ax.set(title=f"Figure {number}. {title}", xlabel="x", yscale=scale)
    ax.legend()
    figure.savefig(folder / f"kim_{number}.png")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--figures", type=Path, default=Path("figures"))
folder = parser.parse_args().figures
folder.mkdir(parents=True, exist_ok=True)
for name, symbol, (for_curve, for_widths) in (("sine", "θ₁", (1, 2)), ("bimodal", "θ₂", (6, 3))):
    x, y, truth, fits, widths = study(name)
    report(name, truth, fits, widths)
    pair = {label: fits[label] for label in ("local", "global")}
    first = {label: fit[:, 0] for label, fit in pair.items()} | {"true": truth}
    draw(folder, for_curve, f"Estimated curve for {symbol}", x, first, y[:, 0])
    draw(folder, for_widths, f"Bandwidths for {symbol}", x, widths, scale="log")
draw(
    folder,
    4,
    "Local bias for θ₂",
    x,
    {label: fit.mean(axis=1) - truth for label, fit in pair.items()},
)
draw(folder, 5, "Local variance for θ₂", x, {label: fit.var(axis=1) for label, fit in pair.items()})
print(f"\nfigures saved in {folder}")
