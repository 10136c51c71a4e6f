"""`jboot.kernel_regression`."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jboot._core.arrays import Array, ArrayLike
from jboot._core.compilation import jit_with_cache
from jboot._core.dataframes import check_indexes, get_column_names
from jboot._core.status import Status, require
from jboot._core.tracing import convert_to_input_array_type, get_concrete_value
from jboot._core.units import subsample_rows
from jboot._core.validation import as_key_data, as_setting, check_choice, get_time_kind
from jboot._resampling.schemes import Scheme
from jboot.bandwidth import Adaptive, Bootstrap, PlugIn, Selector
from jboot.smoothing.curve import fit_curve, reference_method
from jboot.smoothing.dependence import Dependence, as_dependence
from jboot.smoothing.errors import noise_factor
from jboot.smoothing.fit import KernelFit
from jboot.smoothing.kernels import KERNELS
from jboot.smoothing.local import AVERAGED, PRIESTLEY_CHAO, Method, n_terms
from jboot.smoothing.outliers import replace_outliers
from jboot.smoothing.rows import Frame, Rows, Sizes
from jboot.smoothing.sample import CheckedBandwidth, Given, Sample, as_sample
from jboot.tuning.smoothing import DEPENDENCE_ROUNDS, FEWEST_FOR_SELECTION, FIRST_EFFECT

type BandwidthLike = Selector | ArrayLike | Callable[[Array], ArrayLike]
_ADAPTIVE = Adaptive()


def _as_bandwidth(bandwidth: BandwidthLike, sample: Sample) -> tuple[Selector | None, Given | None]:
    x, d = sample.x, sample.x.shape[1]
    if isinstance(bandwidth, Bootstrap) and bandwidth.resamples() and bandwidth.key is not None:
        return dataclasses.replace(bandwidth, key=as_key_data(bandwidth.key)), None
    if isinstance(bandwidth, Selector):
        return bandwidth, None
    if isinstance(bandwidth, type | str):
        raise ValueError(
            f"bandwidth must be a number, a function of x, or a selector such as "
            f"jboot.bandwidth.CrossValidation(), not {bandwidth!r}"
        )
    if callable(bandwidth):
        return None, Given(
            np.ones(()), CheckedBandwidth(bandwidth, subsample_rows(x[:, 0] if d == 1 else x))
        )
    value = as_setting(bandwidth, "bandwidth")
    require(value.shape in ((), (d,)), "bandwidth must be one number, or one for each regressor")
    kind = get_time_kind(bandwidth)
    if d == 1 and kind != sample.time_kind.lower():
        require(not kind, "bandwidth is a time, so it must be a span and x must be dates or spans")
        if (seen := get_concrete_value(value)) is not None:
            require(
                seen >= np.diff(np.unique(x)).min(),
                "a bandwidth that is a number counts seconds, and this is less than any gap in x; "
                "pass a time span, such as np.timedelta64(30, 'D')",
            )
    return None, Given(value, None)


def _as_method(
    kernel: str, degree: int | None, estimator: str, selector: Selector | None, n: int, d: int
) -> Method:
    check_choice(kernel, "kernel", KERNELS)
    check_choice(degree, "degree", (None, 0, 1, 2, 3))
    adaptive = isinstance(selector, Adaptive)
    if estimator == "priestley-chao":
        require(
            d == 1 and not degree and not adaptive,
            "estimator 'priestley-chao' needs one regressor, no degree, "
            "and a bandwidth other than Adaptive()",
        )
        degree = PRIESTLEY_CHAO
    elif degree is None:
        on_surface = 2 if n >= 2 * n_terms(d, 2) else 1
        degree = (AVERAGED if d == 1 else on_surface) if adaptive else 1
    suited = not isinstance(selector, PlugIn) or (d == 1 and degree in (0, 1))
    require(suited, "bandwidth PlugIn() needs one regressor and degree 0 or 1")
    return Method(kernel, int(degree))


@jit_with_cache()
def _cleaned(rows: Rows, method: Method, sizes: Sizes) -> tuple[Rows, Frame, Array]:
    rows, outliers = replace_outliers(rows, method.kernel, sizes)
    return *rows.rescaled(method.degree != PRIESTLEY_CHAO), outliers


def _allowing_for(dependence: Dependence, rows: Rows, kernel: str, sizes: Sizes) -> Rows:
    """The rows with the noise that their dependence amounts to.

    A fit that follows dependent errors hides them, so the rounds start from one that is too smooth.
    """
    least, method = rows.noise_factor, reference_method(kernel, rows.x.shape[1])
    factor = FIRST_EFFECT**0.5 * least
    for _ in range(DEPENDENCE_ROUNDS):
        curve = fit_curve(rows._replace(noise_factor=factor), Adaptive(), method, sizes)
        factor = noise_factor(curve, dependence, least)
    return rows._replace(noise_factor=factor)


def kernel_regression(
    x: ArrayLike,
    y: ArrayLike,
    bandwidth: BandwidthLike = _ADAPTIVE,
    degree: int | None = None,
    kernel: str = "epanechnikov",
    *,
    weights: ArrayLike | None = None,
    scheme: Scheme | None = None,
    robust: bool = False,
    estimator: str = "local-polynomial",
    nan_policy: str = "raise",
) -> KernelFit:
    """Smooth y against x by local polynomials.

    Degree 0 is the Nadaraya-Watson estimate Σ K((x - xᵢ)/h) yᵢ / Σ K((x - xᵢ)/h), equation (3) of
    Kim, *Variable Bandwidth Selection for Kernel Regression*.

    Args:
        x: One regressor (n,), which may be dates, or two or three (n, d). Any order, with ties and
            gaps.
        y: One curve (n,), or k curves on the same design (n, k). If y has two values or is a count,
            the fit and its bands stay within the possible range.
        bandwidth: A selector from `jboot.bandwidth`, a number or time span, or a function of x. It
            is the half-width of the kernel's support; for "gaussian", its standard deviation.
        degree: 0 to 3. By default `Adaptive` averages 1 and 3 (2 on a surface); others use 1.
        kernel: "epanechnikov", "gaussian", "biweight", "tricube", "triangular" or "uniform".
        weights: Observation weights, inversely proportional to the variances.
        scheme: For dependent errors: `Cluster(labels)`, or a block scheme if they are a series
            along x. The bandwidth and the bands allow for them.
        robust: Take the weight from outliers in y, in the fit, its bandwidth and its bands.
        estimator: "local-polynomial" or "priestley-chao".
        nan_policy: "raise", or "omit" to leave out rows that hold NaN or inf.

    Example:
        >>> import jboot
        >>> x, y = jboot.datasets.kim_curve(0, "sine")
        >>> fit = jboot.kernel_regression(x, y)
        >>> round(float(fit.predict(0.125)))
        1
    """
    check_choice(estimator, "estimator", ("local-polynomial", "priestley-chao"))
    centred = estimator != "priestley-chao"  # its weights do not sum to 1
    check_indexes({"x": x, "y": y, "the scheme's labels": getattr(scheme, "labels", None)})
    sample, rows, kept, status = as_sample(x, y, weights, nan_policy, centred, robust)
    n, d = sample.x.shape
    selector, given = _as_bandwidth(bandwidth, sample)
    method = _as_method(kernel, degree, estimator, selector, n, d)
    require(centred or weights is None, "estimator 'priestley-chao' takes no weights")
    fewest = n_terms(d, method.degree)
    if robust or selector:
        fewest = max(fewest + 2, FEWEST_FOR_SELECTION)
    enough = (n if weights is None else rows.n_used) >= fewest
    status = status | require(enough, f"too few points: x needs at least {fewest} rows here")

    sizes = Sizes.of(n, d, on_grid=not isinstance(selector, Adaptive | None))
    dependence = as_dependence(scheme, sample.x, kept, len(rows.x))
    require(
        dependence is None or isinstance(selector, Adaptive | None),
        "this selector assumes independent errors; with a scheme, use Adaptive() or a number",
    )
    y_frame, flagged, data = sample.y_frame, None, rows
    if robust:
        rows, frame, flagged = _cleaned(rows, method, sizes)
        y_frame = y_frame.refined(convert_to_input_array_type(frame, data))
    if dependence is not None:
        rows = _allowing_for(dependence, rows, kernel, sizes)
    curve = fit_curve(rows, selector, method, sizes).delivered(data)
    allowed = 0 if dependence is None else int(Status.DEPENDENT_ERRORS)
    status = status | curve.status & np.int32(~allowed)
    sample = dataclasses.replace(sample, y_frame=y_frame, given=given)
    if given:  # the bandwidth is tried on the data, to report on it now
        query, _, checked = sample.query(sample.some_points(curve))
        status = status | checked | curve.values(query)[1]
    names = (", ".join(sample.columns or ("x",)), ", ".join(get_column_names(y) or ("y",)))
    return KernelFit(
        sample, curve, convert_to_input_array_type(flagged, data), dependence, status, names
    )
