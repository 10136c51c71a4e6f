"""The long-run variance of a series of influence values, and its uncertainty.

The influences are modelled as white noise plus an autoregression at lag 1 or at a seasonal lag. The
former also describes the squares of a GARCH series. A grid of such models is weighted by Whittle's
likelihood at the low frequencies, and the long-run variance is averaged over them. Selecting one
model would fail: in a few hundred rows, a weak but slow component can multiply the variance without
being significant.

Such a component is typical where the influences follow the volatility, as for a variance or a tail
quantile. Those influences are asymmetric, so its prior weight grows with their asymmetry.
examples/studies/series_coverage.py measures the coverage that the priors give.
"""

import functools
from typing import NamedTuple

import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    cast_to_float,
    compute_norm,
    divide_or_zero,
    dot,
    get_namespace,
)

# The AR(1) coefficients, and the fractions of the variance of a strong and of a weak component.
_AR_COEFFICIENTS = (-0.6, -0.3, *(1 - 0.5 ** (step / 2) for step in range(17)))
_STRONG_FRACTIONS, _WEAK_FRACTIONS = (0.5, 0.7, 0.85, 0.95, 1.0), (0.05, 0.1, 0.2, 0.3)
_WEAK_ODDS = 0.02
# The prior odds of a weak, slow component under full asymmetry, and the usual AR coefficients of
# volatility. Higher odds increase coverage on GARCH series, and the width on others.
_VOLATILITY_ODDS, _VOLATILITY_RANGE = 1.5, (0.92, 0.98)
_FULL_ASYMMETRY = 0.5  # Σu|u| / Σu² of the influences u is 0 for a mean and 0.6 for a variance
_SEASONAL_ODDS = 0.05
_SEASONAL_COEFFICIENTS, _SEASONAL_FRACTIONS = (0.4, 0.6, 0.75, 0.9), (0.6, 1.0)
_SEASONAL_LAG_1_COEFFICIENTS = (0.0, 0.6)  # as in a multiplicative seasonal ARIMA
_MIN_PERIOD_COUNT, _MAX_PERIOD = 4, 60
_FREQUENCY_FACTOR = 2.5  # times √n frequencies are fitted, so the models matter less as n grows


class _Models(NamedTuple):
    """One row per model, at unit variance."""

    spectra: Array  # (models, frequencies)
    inflation: Array
    correlation_length: Array
    prior: Array
    volatility_prior: Array


def _describe_ar_models(m: int, count: int, phi: Array, fraction: Array, lag: Array) -> list[Array]:
    """Return the first three `_Models` fields of xₜ = φ xₜ₋ₗ + eₜ plus white noise."""
    cosines = np.cos(2 * np.pi * lag * np.arange(1, count + 1) / m)
    spectra = 1 - fraction + fraction * (1 - phi**2) / (1 + phi**2 - 2 * phi * cosines)
    steps = np.arange(1, m)
    terms = np.maximum(1 - lag * steps / m, 0) * phi**steps
    length = 2 * lag * fraction * np.abs(phi) / (1 - phi) / (1 - phi + 2 * fraction * phi)
    return [spectra, 1 + 2 * fraction * terms.sum(axis=1, keepdims=True), length]


def _create_grid(*values: ArrayLike) -> list[Array]:
    return [axis.reshape(-1, 1) for axis in np.meshgrid(*values)]


@functools.lru_cache(maxsize=8)
def _create_models(m: int, count: int) -> _Models:
    """Return the models of a series of length `m`, at its lowest `count` frequencies."""
    phi, fraction, lag = _create_grid(_AR_COEFFICIENTS, _WEAK_FRACTIONS + _STRONG_FRACTIONS, [1])
    uniform = np.interp(phi, _AR_COEFFICIENTS, np.gradient(_AR_COEFFICIENTS))  # in φ
    is_weak = fraction < min(_STRONG_FRACTIONS)
    is_volatility = is_weak & (_VOLATILITY_RANGE[0] < phi) & (phi < _VOLATILITY_RANGE[1])
    strong, weak, slow = (
        x / x.sum() for x in (uniform * ~is_weak, uniform * is_weak, is_volatility)
    )
    plain = *_describe_ar_models(m, count, phi, fraction, lag), strong + _WEAK_ODDS * weak, slow

    periods = np.arange(2, min(m // _MIN_PERIOD_COUNT, _MAX_PERIOD) + 1)
    phi, fraction, lag, phi_1 = _create_grid(
        _SEASONAL_COEFFICIENTS, _SEASONAL_FRACTIONS, periods, _SEASONAL_LAG_1_COEFFICIENTS
    )
    spectra, inflation, length = _describe_ar_models(m, count, phi, fraction, lag)
    lag_1 = _describe_ar_models(m, count, phi_1, np.ones_like(phi), np.ones_like(lag))
    prior = _SEASONAL_ODDS * divide_or_zero(1 / lag, (1 / lag).sum())
    seasonal = spectra * lag_1[0], inflation * lag_1[1], length + lag_1[2], prior, 0 * prior
    return _Models(*map(np.concatenate, zip(plain, seasonal, strict=True)))


class Autocorrelation(NamedTuple):
    """The estimates for k series of m influence values."""

    correlation: Array  # (m, k), circular
    inflation: Array  # (k,): the variance of the sum over that for independent terms
    degrees_of_freedom: Array  # of `inflation`
    correlation_length: Array  # |Σ|k|γ(k) / Σγ(k)|, the relative bias of blocks of length 1


def estimate_autocorrelation(influences: Array, n: int) -> Autocorrelation:
    """Average the models for centred `influences` (m, k) that cover `n` rows."""
    xp, m = get_namespace(influences), len(influences)
    influences = divide_or_zero(influences, compute_norm(influences)[None])
    transform = xp.fft.rfft(influences, axis=0)
    periodogram = transform.real**2 + transform.imag**2
    count = min(m // 2, round(_FREQUENCY_FACTOR * n**0.5))
    models = _Models(*(cast_to_float(field, xp) for field in _create_models(m, count)))

    asymmetry = (influences * xp.abs(influences)).sum(axis=0, keepdims=True) / _FULL_ASYMMETRY
    prior = models.prior + _VOLATILITY_ODDS * xp.minimum(asymmetry**4, 1) * models.volatility_prior
    scales = dot(1 / models.spectra, periodogram[1 : count + 1] + 1e-6) / count
    log_likelihood = -count * xp.log(scales) - xp.log(models.spectra).sum(axis=1, keepdims=True)
    weights = prior * xp.exp(log_likelihood - log_likelihood.max(axis=0, keepdims=True))
    weights = weights / weights.sum(axis=0, keepdims=True)

    logs = xp.log(scales * models.inflation)
    mean = (weights * logs).sum(axis=0)
    variance = (weights * (logs - mean[None]) ** 2).sum(axis=0) + 1 / count
    return Autocorrelation(
        correlation=xp.fft.irfft(periodogram, m, axis=0),
        inflation=xp.exp(mean),
        degrees_of_freedom=1 + 2 / variance,  # at which log χ² has this variance
        correlation_length=xp.expm1((weights * xp.log1p(models.correlation_length)).sum(axis=0)),
    )
