"""Bandwidth selectors for `kernel_regression`. Each searches a log grid that scales with x."""

from jboot._core.arrays import KeyLike
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.validation import as_count

__all__ = ["AICc", "Adaptive", "Bootstrap", "CrossValidation", "PlugIn"]


class Selector:
    """The base class of the selectors."""


@pytree_dataclass
class CrossValidation(Selector):
    """One bandwidth for all x: the one with the least leave-one-out squared error."""


@pytree_dataclass
class AICc(Selector):
    """One bandwidth for all x, by the corrected AIC of Hurvich, Simonoff and Tsai (1998)."""


@pytree_dataclass
class PlugIn(Selector):
    """One bandwidth for all x: the asymptotic optimum, given estimates of noise and curvature.

    For one regressor and degree 0 or 1.
    """


@pytree_dataclass
class Bootstrap(Selector):
    """Kim's local bandwidth: at each x, the minimiser of the bootstrap mean squared error.

    The pilot is the cross-validated fit, and its centred residuals are resampled.
    `Bootstrap(key, n_resamples=100)` with `degree=0` is the method as published.

    Attributes:
        key: With none, the criterion is computed exactly, as if from infinitely many resamples.
        n_resamples: The number of resamples when there is a key; by default 100.
        wild: Keep each residual at its own x, with a random sign. This suits unequal variance.
    """

    key: KeyLike | None = None
    n_resamples: int | None = static_field(default=None)
    wild: bool = static_field(default=False)

    def resamples(self) -> int:
        """The number of resamples to draw; 0 for the exact criterion."""
        if self.key is None and self.n_resamples is not None:
            raise ValueError("n_resamples needs a key: Bootstrap(key, n_resamples=100)")
        wanted = 100 if self.n_resamples is None else self.n_resamples
        return 0 if self.key is None else as_count(wanted, "n_resamples")


@pytree_dataclass
class Adaptive(Selector):
    """The default: a smoothed, softened and iterated form of Kim's criterion.

    It averages local linear and cubic fits over many bandwidths, with weights that vary along x,
    allows for unequal variance, and is differentiable.
    """
