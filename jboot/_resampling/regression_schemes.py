"""Schemes that only a regression fit can carry out."""

from typing import Any

from jboot._core.arrays import Array, PyTree
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import MULTIPLIERS
from jboot._core.validation import check_choice
from jboot._resampling.groups import Cluster
from jboot._resampling.schemes import Iid, Scheme


class _RegressionScheme(Scheme):
    def indices(self, key: Array, n: int) -> Array:
        raise ValueError(f"scheme {type(self).__name__} needs a regression: use fit.bootstrap")


@pytree_dataclass
class Residual(_RegressionScheme):
    """For `fit.bootstrap`: keeps X, and draws the fit's residuals with replacement.

    Example:
        >>> import jboot
        >>> fit = jboot.lws(0, *jboot.datasets.contaminated_regression(0, 40, 2))
        >>> fit.bootstrap(1, 99, jboot.schemes.Residual()).replicates.shape
        (99, 2)
    """


@pytree_dataclass
class Wild(_RegressionScheme):
    """For `fit.bootstrap`: keeps X, and multiplies each residual by a random number.

    Args:
        distribution: "rademacher", "mammen" or "webb". "auto" selects Rademacher's two signs or,
            for clusters, Webb's six values, which give even a few clusters many patterns.
        clusters: A label for each row, or the name of a column of a formula's data. The rows of a
            cluster share their multiplier. As in `Cluster`, there may be two dimensions.

    Example:
        >>> import jboot
        >>> jboot.schemes.Wild(clusters="firm").distribution
        'webb'
    """

    distribution: str = static_field(default="auto")
    clusters: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.distribution, str) and self.distribution == "auto":
            default = "rademacher" if self.clusters is None else "webb"
            object.__setattr__(self, "distribution", default)
        check_choice(self.distribution, "distribution", MULTIPLIERS)

    def prepare(self, data: PyTree, row_mask: Array | None) -> Wild:
        if self.clusters is None:
            return self
        return Wild(self.distribution, Cluster(self.clusters).prepare(data, row_mask).labels)


@pytree_dataclass
class Linearised(Iid):
    """For `fit.bootstrap`: draws pairs, and takes one linear step from the fit instead of a search.

    Example:
        >>> import jboot
        >>> fit = jboot.lws(0, *jboot.datasets.contaminated_regression(0, 40, 2))
        >>> fit.bootstrap(1, 99, jboot.schemes.Linearised()).replicates.shape
        (99, 2)
    """
