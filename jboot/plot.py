"""Pictures of results. Each function draws on matplotlib axes, `ax` or new, and returns them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jboot._core.distributions import compute_chi_square_quantile, compute_normal_quantile
from jboot._core.extras import import_extra
from jboot._core.status import require
from jboot._core.units import as_times, choose_time_unit
from jboot._core.validation import as_floats
from jboot._resampling.result import BootstrapResult
from jboot._robust.fit import RegressionFit
from jboot._robust.m_estimation import OUTLIER_CUTOFF
from jboot._robust.path import TrimmingPath
from jboot._simulation.coverage import Coverage
from jboot.smoothing.fit import CurveDifference, KernelFit
from jboot.smoothing.rules import Averaged

__all__ = [
    "bandwidth",
    "coverage",
    "criterion",
    "curve",
    "histogram",
    "outlier_map",
    "path",
    "qq",
    "residuals",
]

_GUIDE = {"color": "0.5", "linewidth": 0.8, "linestyle": "--"}
_LABELLED_ROWS = 8
_LABEL_SIZE = 8  # points
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")  # matplotlib's colours repeat after ten


def _text(name: str) -> str:
    """A user's name as plain text: no mathematics, and not hidden from legends."""
    return ("\u200b" if name.startswith("_") else "") + name.replace("$", r"\$")


def _axes(ax: Any, xlabel: str, ylabel: str) -> Any:
    if ax is None:
        _, ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")
    ax.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    return ax


def histogram(
    boot: BootstrapResult,
    component: int | str = 0,
    confidence_level: float = 0.95,
    method: str | None = None,
    ax: Any = None,
) -> Any:
    """The replicates of one component, by position or name, its interval and any second mode."""
    table = boot.summary(confidence_level, method)
    names = list(table.rows)
    require(
        component in names or component in range(len(names)), f"component must be one of {names}"
    )
    index = names.index(component) if isinstance(component, str) else component
    values = np.asarray(boot.replicate_matrix()[:, index])
    mode = None if "second_mode" in dict(boot.refusals) else boot.second_mode()
    ax = _axes(ax, names[index], "replicates")
    ax.hist(values[np.isfinite(values)], bins=50, color="C0", alpha=0.7)
    low, high, estimate = (table.columns[name][index] for name in ("low", "high", "estimate"))
    ax.axvspan(low, high, color="C0", alpha=0.12, label=f"{table.facts['interval']} interval")
    ax.axvline(estimate, color="black", label="estimate")
    if mode is not None and mode.found:
        ax.axvline(
            mode.coef[index], color="C3", linestyle="--", label=f"second mode ({mode.share:.0%})"
        )
    ax.legend()
    return ax


def _scores(fit: RegressionFit) -> tuple[Any, str]:
    """Residuals in their rows' standard deviations, unless the fit is exact."""
    if not fit.scale > 0:
        return np.asarray(fit.residuals), "residual"
    design = fit._design
    label = "residual / scale" if design.variances is None else "residual / (scale × √variance)"
    return np.asarray(fit.residuals / (fit.scale * design.deviations)), label


def _label_outliers(fit: RegressionFit, horizontal: Any, ax: Any) -> Any:
    """Number the largest outliers, each at the nearest free place. Draw all else first."""
    points = np.column_stack([horizontal, _scores(fit)[0]])
    outliers = np.flatnonzero(fit.outliers)
    rows = outliers[np.argsort(-np.abs(points[outliers, 1]))[:_LABELLED_ROWS]]
    # From here on lengths are in label heights, as the axes are now laid out.
    ax.autoscale_view()
    height = _LABEL_SIZE * ax.figure.dpi / 72
    marks, (low, high) = ax.transData.transform(points) / height, ax.bbox.get_points() / height
    angles = np.arange(16) * np.pi / 8
    rays = np.column_stack([np.cos(angles), np.sin(angles)])
    reach = np.repeat(np.arange(1.0, 8.0), len(rays))
    taken: list[tuple[Any, Any]] = []
    for row in rows:
        half = np.array([0.35 * len(str(row)) + 0.15, 0.7])
        offsets = np.resize(rays, (len(reach), 2)) * (reach[:, None] + half - half[1] + 0.2)
        places = marks[row] + offsets
        near = marks[(np.abs(marks - marks[row]) < reach[-1] + 2 * half + 1).all(axis=1)]
        near = np.unique(near.round(1), axis=0)
        on_mark = (np.abs(places[:, None] - near[None]) < half + 0.2).all(axis=2).any(axis=1)
        outside = ((places - half < low) | (places + half > high)).any(axis=1)
        on_label = np.zeros(len(places), bool)
        for place, other in taken:
            on_label |= (np.abs(places - place) < half + other).all(axis=1)
        best = np.lexsort([reach, on_mark, outside, on_label])[0]
        taken.append((places[best], half))
        line = {"arrowstyle": "-", "color": "0.5", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        crowded = reach[best] > 1 or (np.abs(near - marks[row]) < 1).all(axis=1).sum() > 1
        ax.annotate(
            str(row),
            points[row],
            offsets[best] * _LABEL_SIZE,
            textcoords="offset points",
            size=_LABEL_SIZE,
            ha="center",
            va="center",
            bbox={"boxstyle": "square,pad=0.05", "visible": False},  # where the line starts
            arrowprops=line if crowded else None,
        )
    return ax


def _against(fit: RegressionFit, horizontal: Any, label: str, ax: Any) -> Any:
    scores, name = _scores(fit)
    ax = _axes(ax, label, name)
    ax.scatter(horizontal, scores, s=16, c=np.where(fit.outliers, "C3", "C0"))
    for side in (-1, 1) if fit.scale > 0 else (0,):
        ax.axhline(side * OUTLIER_CUTOFF, **_GUIDE)
    return ax


def residuals(fit: RegressionFit, ax: Any = None) -> Any:
    """Standardised residuals against fitted values; the largest outliers show their row numbers."""
    return _label_outliers(fit, fit.fitted, _against(fit, fit.fitted, "fitted value", ax))


def outlier_map(fit: RegressionFit, ax: Any = None) -> Any:
    """Standardised residuals against robust distances: bad leverage lies right, off the band."""
    distances = fit.robust_distances()
    ax = _against(fit, distances, "robust distance of X", ax)
    ax.axvline(
        compute_chi_square_quantile(0.975, max(fit.varied_columns().sum(), 1)) ** 0.5, **_GUIDE
    )
    return _label_outliers(fit, distances, ax)


def qq(fit: RegressionFit, ax: Any = None) -> Any:
    """Standardised residuals against normal quantiles."""
    ranks = np.argsort(np.argsort(_scores(fit)[0]))
    quantiles = compute_normal_quantile((ranks + 0.5) / len(ranks))
    ax = _against(fit, quantiles, "normal quantile", ax)
    ax.axline((0, 0), slope=float(fit.scale > 0), color="black", linewidth=0.8)
    return _label_outliers(fit, quantiles, ax)


def path(result: TrimmingPath, ax: Any = None) -> Any:
    """Each coefficient against the trimming level, in the units of `result.standardised`."""
    ax = _axes(ax, "trimming level t", "standardised coefficient\n(× spread of x / spread of y)")
    order, many = np.argsort(result.t), len(result.names) > _COLOURS
    for k, (name, values) in enumerate(zip(result.names, result.standardised.T, strict=True)):
        dashes = _DASHES[k // _COLOURS % len(_DASHES)]
        label = _text("intercept (centred)" if (k, name) == (0, "intercept") else name)
        ax.plot(result.t[order], values[order], "o" + dashes, markersize=3, label=label)
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "x-small"}
    ax.legend(**beside | {"ncols": -(-len(result.names) // (2 * _COLOURS))} if many else {})
    return ax


def _placed(fit: KernelFit, x: Any) -> Any:
    """Numbers as dates, if x was given so. Matplotlib has no axis for time spans."""
    return as_times(np.asarray(x), "M" * (fit.sample.time_kind == "M"))


def _grid(fit: KernelFit) -> Any:
    """Values of x, evenly spaced and also where the selector looked closely."""
    require(fit.x.ndim == 1 and fit.y.ndim == 1, "this plot needs one regressor and one curve")
    x = np.asarray(fit.sample.x)
    at = np.linspace(x.min(), x.max(), 300)
    if isinstance(rule := fit.curve.rule, Averaged):
        at = np.union1d(at, fit.sample.x_frame.restored(rule.table.nodes[:, None]))
    return _placed(fit, at)


def curve(
    fit: KernelFit | CurveDifference,
    key: Any = 0,
    confidence_level: float | None = 0.95,
    simultaneous: bool = False,
    ax: Any = None,
    *,
    derivative: int = 0,
    color: Any = None,
    label: str | None = None,
) -> Any:
    """The data, the curve and its band; `confidence_level=None` leaves the band out.

    A `derivative`, or a difference of two curves, is drawn with a line at 0 in place of the data.
    For groups, draw each on the same `ax` with its `label`; each takes the next colour, or `color`.
    """
    fits = (fit.first, fit.second) if isinstance(fit, CurveDifference) else (fit,)
    grids, (xlabel, ylabel) = [_grid(one) for one in fits], fits[0].names
    at = np.unique(np.concatenate(grids))
    at = at[(at >= max(grid[0] for grid in grids)) & (at <= min(grid[-1] for grid in grids))]
    require(len(at) > 1, "the two curves share no range of x")
    values = fit.predict(at, derivative)
    ylabel = ("", "slope of ", "second derivative of ")[derivative] + ylabel
    ylabel += ("", ", per second", ", per second²")[derivative * bool(fits[0].sample.time_kind)]
    ax = _axes(ax, xlabel, "difference in " * (len(fits) - 1) + ylabel)
    (line,) = ax.plot(at, values, color=color, label="fit" if label is None else _text(str(label)))
    if derivative or isinstance(fit, CurveDifference):
        ax.axhline(0, **_GUIDE)
    else:
        shown, grouped = np.s_[:: -(-len(fit.x) // 20_000)], label is not None or color is not None
        style = {"color": line.get_color(), "alpha": 0.4} if grouped else {"color": "0.55"}
        x, y, far = (
            np.asarray(part[shown])
            for part in (_placed(fit, fit.sample.x[:, 0]), fit.y, fit.outliers)
        )
        ax.scatter(x[~far], y[~far], s=10, linewidths=0, **style)
        if far.any():
            ax.scatter(x[far], y[far], s=16, marker="x", color=style["color"] if grouped else "C3")
    if confidence_level is not None:
        name = f"{100 * confidence_level:g}% {'simultaneous' if simultaneous else 'pointwise'} band"
        ends = fit.band(key, at, confidence_level, simultaneous, derivative=derivative)
        style = {"color": line.get_color(), "label": name if label is None else None}
        ax.fill_between(at, *ends, alpha=0.25, linewidth=0, **style)
    ax.legend()
    return ax


def _spans(fit: KernelFit) -> tuple[Any, str]:
    """What turns this fit's bandwidths into numbers, and their axis label."""
    name, seconds = "", 1.0
    if fit.sample.time_kind:
        name, seconds = choose_time_unit(
            np.median(as_floats(fit.bandwidth_at(_grid(fit)), "bandwidth"))
        )
    return lambda widths: as_floats(widths, "bandwidth") / seconds, f"bandwidth{name}"


def bandwidth(fit: KernelFit, ax: Any = None) -> Any:
    """The bandwidth h(x), and the pilot's."""
    at, (number, name) = _grid(fit), _spans(fit)
    ax = _axes(ax, fit.names[0], name)
    ax.plot(at, number(fit.bandwidth_at(at)), label="h(x)")
    if (selection := fit.selection) is not None and selection.points is not None:
        ax.axhline(number(selection.pilot_bandwidth), label="global pilot", **_GUIDE)
    ax.set_ylim(bottom=0)
    ax.legend()
    return ax


def criterion(fit: KernelFit, ax: Any = None) -> Any:
    """The bootstrap MSE over x and h with the chosen path; for a global selector, its curve."""
    at, selection, (number, name) = _grid(fit), fit.selection, _spans(fit)
    if selection is None:
        raise ValueError("this fit's bandwidth was given, so there is no criterion to draw")
    if selection.points is None:
        ax = _axes(ax, name, "criterion")
        ax.semilogx(number(selection.grid), selection.criterion)
        ax.axvline(number(fit.bandwidth_at(at[150])), **_GUIDE)
        return ax
    points, columns = np.unique(as_floats(selection.points, "x"), return_index=True)
    risk = selection.criterion[:, columns]
    ax = _axes(ax, fit.names[0], name)
    positive = np.maximum(risk, 1e-300)
    relative = np.log10(positive / positive.min(axis=0))
    mesh = ax.pcolormesh(
        _placed(fit, points),
        number(selection.grid),
        relative,
        shading="gouraud",
        cmap="viridis_r",
        vmax=1.5,
    )
    ax.figure.colorbar(mesh, ax=ax, label="log10 of bootstrap MSE over its least")
    ax.plot(at, number(fit.bandwidth_at(at)), color="C3", label="chosen")
    ax.set_yscale("log")
    ax.legend()
    return ax


def coverage(
    results: Mapping[str, Coverage], confidence_level: float = 0.95, ax: Any = None
) -> Any:
    """Each method's hits, within two Monte Carlo standard errors, beside the nominal level."""
    ax, cells = _axes(ax, "coverage", ""), list(results.values())
    errors = [2 * cell.hits_error for cell in cells]
    ax.errorbar([cell.hits for cell in cells], range(len(cells)), xerr=errors, fmt="o", capsize=3)
    labels = [f"{_text(name)}\nwidth {cell.width:.3g}" for name, cell in results.items()]
    ax.set(yticks=range(len(cells)), yticklabels=labels, ylim=(len(cells) - 0.5, -0.5))
    ax.axvline(confidence_level, **_GUIDE)
    return ax
