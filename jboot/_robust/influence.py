"""An M-estimate as a linear function of its errors, and the wild bootstrap of that function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jboot._core.arrays import (
    Array,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    einsum,
    take,
)
from jboot._core.batching import map_batches
from jboot._core.compilation import jit_with_cache
from jboot._core.linalg import compute_gram, invert_cholesky_factor, normalize_rows, sum_products
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import derive_key, draw_multipliers
from jboot._robust.clusters import (
    ClusterCodes,
    combine_two_way,
    compute_jackknife_residuals,
)
from jboot._robust.design import PaddedData
from jboot._robust.m_estimation import Biweight, compute_whitener

_MIN_SLOPE = 0.15  # of the mean slope; a flatter direction cannot be distinguished from 0


class Influence(NamedTuple):
    """Errors `e` move β by `sensitivity.T @ e`. Rows are padded, and weighted by √(weight)."""

    sensitivity: Array  # (n, p)
    basis: Array  # (n, p): the weighted design, with orthonormal columns
    sample_weights: Array
    weights: Array  # the biweights
    residuals: Array
    errors: Array  # the residuals, corrected for the leverage of their row or cluster
    contributions: Array  # (units, p): the change in β from each independent row or cluster
    clusters: tuple[ClusterCodes, ...] = ()  # one for each dimension

    @property
    def leverages(self) -> Array:
        return (self.basis**2).sum(axis=1)

    def estimate_row_variances(self, residuals: Array) -> Array:
        """Return HC2's r² / (1 - h) for columns of residuals, with a fraction h² of it pooled.

        The residual of a row that determines a coefficient is 0 whatever its variance.
        """
        leverages, weights = self.leverages[:, None], self.weights[:, None]
        dof = (self.sample_weights[:, None] * weights * (1 - leverages)).sum()
        pooled = divide_or_zero((weights * residuals**2).sum(axis=0, keepdims=True), dof)
        return residuals**2 * (1 + leverages) + leverages**2 * self.sample_weights[:, None] * pooled

    @jit_with_cache()
    def compute_degrees_of_freedom(self, linear_map: Array) -> Array:
        """Return Satterthwaite's degrees of freedom for the variance of each output (k, p)."""
        max_dof = dot((self.sample_weights > 0) * self.weights, 1 - self.leverages)

        def match_moments(variances: Array, max_dof: Array) -> Array:
            fractions = divide_or_zero(variances, variances.sum())
            return 1 / jnp.maximum(dot(fractions, fractions), 1 / jnp.maximum(max_dof, 1))

        def compute_output_dof(row: Array) -> Array:
            variances = self.sample_weights * dot(self.sensitivity, row) ** 2
            by_dimension = [
                match_moments(clusters.sum_rows(variances), clusters.is_present.sum() - 1)
                for clusters in self.clusters
            ]
            return jnp.stack(by_dimension or [match_moments(variances, max_dof)]).min()

        return jax.lax.map(compute_output_dof, normalize_rows(linear_map)[0], batch_size=16)


def _invert_slopes(data: PaddedData, biweight: Biweight, scores: Array, whitened: Array) -> Array:
    """Return (Σ ψ' x x')⁻¹ for columns `whitened` (p, n) in which Σ w x x' = I.

    ψ' is the secant over one standard error of the fit, since few rows lie on the ramp.
    """
    spans = compute_safe_sqrt(jnp.minimum((whitened**2).sum(axis=0), 1)) + 0.01
    above, below = (u * biweight.compute_weights(u) for u in (scores + spans, scores - spans))
    slopes = data.sample_weights * (above - below) / (2 * spans)
    total_weight = dot(data.sample_weights, biweight.compute_weights(scores))
    mean = jnp.maximum(divide_or_zero(slopes.sum(), total_weight), _MIN_SLOPE)
    s, f, identity = compute_gram(whitened, slopes) / mean, _MIN_SLOPE, jnp.eye(len(whitened))
    # (s + f) / (s² + s f + f²) is about 1 / s, but at most 1 / f; its denominator is positive.
    factor = invert_cholesky_factor(dot(s, s) + f * s + f**2 * identity)
    return dot(dot(factor.T, factor), s + f * identity) * (1 + f + f**2) / ((1 + f) * mean)


@jit_with_cache()
def compute_influence(
    data: PaddedData, biweight: Biweight, scale: Array, clusters: tuple[ClusterCodes, ...]
) -> Influence:
    """Linearise the M-estimate at 0. Two-way `clusters` end with their intersections."""
    scores = data.response / scale
    weights = biweight.compute_weights(scores)
    whitener = compute_whitener(data.columns, data.sample_weights * weights)
    whitened = dot(whitener, data.columns)
    roots = compute_safe_sqrt(data.sample_weights * weights)
    basis, residuals = (whitened * roots[None]).T, roots * data.response
    sensitivity = dot(basis, dot(_invert_slopes(data, biweight, scores, whitened), whitener))
    fields = sensitivity, basis, data.sample_weights, weights, residuals
    if not clusters:
        variances = Influence(*fields, residuals, basis).estimate_row_variances(residuals[:, None])
        # Where the fit passes through a row, rounding must not choose the sign.
        errors = jnp.where(residuals < -1e-3, -1, 1) * compute_safe_sqrt(variances[:, 0])
        return Influence(*fields, errors, sensitivity * errors[:, None])
    by_dimension = [compute_jackknife_residuals(basis, residuals, codes) for codes in clusters]
    sums = [
        codes.sum_rows(sensitivity * errors[:, None])
        for codes, errors in zip(clusters, by_dimension, strict=True)
    ]
    contributions = sums[0] if len(sums) == 1 else combine_two_way(*sums)
    return Influence(*fields, by_dimension[0], contributions, clusters[:2])


@pytree_dataclass
class WildSampler:
    """Multiplies each unit's contribution by a random number."""

    key_data: Array
    influence: Influence
    distribution: str = static_field()

    def draw_multipliers(self, indices: Array) -> Array:
        """Return (resamples, units)."""
        count = len(self.influence.contributions)
        return jax.vmap(
            lambda i: draw_multipliers(derive_key(self.key_data, i), count, self.distribution)
        )(indices)

    def compute_replicates(self, indices: Array) -> Array:
        """Return the change in β (resamples, p) in the resamples with these indices."""
        return sum_products(self.draw_multipliers(indices), self.influence.contributions.T)

    @jit_with_cache(2)
    def compute_standard_errors(self, linear_map: Array, count: int) -> tuple[Array, Array]:
        """Return the sandwich errors of the outputs (k, p) in each resample, and in the data."""
        influence, (linear_map, units) = self.influence, normalize_rows(linear_map)
        sensitivity, clusters = dot(influence.sensitivity, linear_map.T), influence.clusters

        def compute_sandwich(residuals: Array) -> Array:
            if clusters:
                scores = clusters[0].sum_rows(residuals[:, :, None] * sensitivity[:, None])
                return units.T * compute_safe_sqrt((scores**2).sum(axis=0))
            variances = influence.estimate_row_variances(residuals)
            return units.T * compute_safe_sqrt(einsum("nb,nk->bk", variances, sensitivity**2))

        def compute_batch(indices: Array) -> Array:
            multipliers = self.draw_multipliers(indices).T
            multipliers = take(multipliers, clusters[0].codes) if clusters else multipliers
            errors = influence.errors[:, None] * multipliers
            fitted = dot(influence.basis, sum_products(influence.basis.T, errors.T))
            return compute_sandwich(errors - fitted)

        item_bytes = 8 * (sensitivity.size if clusters else len(sensitivity))
        in_data = compute_sandwich(influence.residuals[:, None])[0]
        return map_batches(compute_batch, count, item_bytes), in_data
