"""The "widened" interval, which allows for a variance estimated from few clusters, blocks or rows.

Resampling clusters that hold fractions w of the rows estimates a variance by a sum of squared
cluster residuals. For the mean of independent rows, that is the true variance times the quadratic
form of M = diag(w) - wwᵀ. So it is too small by the factor tr M, and by Satterthwaite's
approximation it has ν = (tr M)² / tr M² degrees of freedom. G equal clusters give (G - 1) / G and
G - 1.

Dividing each replicate's error by √(tr M · χ²/ν) turns a normal bootstrap distribution into
Student's t, and preserves the skewness of any other. The interval is their percentile interval.
BCa's corrections are omitted: a few clusters estimate them so poorly that they reduce coverage.

An M-estimate supplies each component's ν, with a variance ratio of 1. A time series supplies
both for each component, and a skewness.
"""

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree
from jboot._core.pytree import pytree_dataclass

_MIN_CLUSTERS_FOR_DEFAULT = 100  # from here widening adds under 2%, less than BCa's corrections


@pytree_dataclass
class Widening:
    """Each field is one array for all components, or has the structure of the estimate."""

    degrees_of_freedom: PyTree
    variance_ratio: PyTree = np.float64(1)  # the bootstrap variance over the true one
    skewness: PyTree = None  # of a time series, on the scale of BCa's acceleration

    @staticmethod
    def from_cluster_sizes(sizes: Array) -> Widening:
        fractions = np.asarray(sizes, float) / np.sum(sizes)
        diagonal, squares = fractions * (1 - fractions), fractions**2
        trace, trace_of_square = diagonal.sum(), diagonal @ diagonal
        return Widening(trace**2 / (trace_of_square + squares @ (squares.sum() - squares)), trace)

    def broadcast_fields(self, estimate: PyTree) -> dict[str, PyTree]:
        """Return the fields that are set, each with the structure of `estimate`."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return {name: jax.tree.broadcast(value, estimate) for name, value in fields.items()}


def choose_cluster_method(sizes: Array, default_method: str) -> str:
    """Return `default_method` if Kish's effective number of clusters is large, else "widened"."""
    effective_count = np.sum(sizes, dtype=float) ** 2 / np.sum(np.square(sizes, dtype=float))
    return default_method if effective_count >= _MIN_CLUSTERS_FOR_DEFAULT else "widened"
