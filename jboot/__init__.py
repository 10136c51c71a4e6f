"""Bootstrap inference for robust and kernel regression, in JAX."""

import importlib
from types import ModuleType

from jboot import bandwidth, datasets, formula, plot, schemes, stats
from jboot._core.status import BootstrapWarning, Status, explain
from jboot._core.summary import Summary
from jboot._resampling.bootstrap import bootstrap
from jboot._resampling.intervals import Interval
from jboot._resampling.modes import SecondMode
from jboot._resampling.result import BootstrapResult
from jboot._resampling.time_series import optimal_block_length
from jboot._robust.comparison import Comparison, compare
from jboot._robust.estimators import lts, lws, mm, ols, soft_lws
from jboot._robust.fit import RegressionFit
from jboot._robust.loss import lws_loss
from jboot._robust.path import TrimmingPath, trimming_path
from jboot._robust.wald import HypothesisTest
from jboot._robust.weights import RankWeights
from jboot._simulation.coverage import Coverage, coverage
from jboot._simulation.performance import performance
from jboot._simulation.simulate import simulate
from jboot._simulation.storage import load_checkpoint
from jboot.smoothing.fit import CurveDifference, KernelFit, Selection
from jboot.smoothing.regression import kernel_regression
from jboot.version import __version__

__all__ = [
    "BootstrapResult",
    "BootstrapWarning",
    "Comparison",
    "Coverage",
    "CurveDifference",
    "HypothesisTest",
    "Interval",
    "KernelFit",
    "RankWeights",
    "RegressionFit",
    "SecondMode",
    "Selection",
    "Status",
    "Summary",
    "TrimmingPath",
    "__version__",
    "bandwidth",
    "bootstrap",
    "compare",
    "coverage",
    "datasets",
    "explain",
    "formula",
    "kernel_regression",
    "load_checkpoint",
    "lts",
    "lws",
    "lws_loss",
    "mm",
    "ols",
    "optimal_block_length",
    "performance",
    "plot",
    "schemes",
    "simulate",
    "soft_lws",
    "stats",
    "trimming_path",
]


def __getattr__(name: str) -> ModuleType:
    if name == "sklearn":  # imported on first use, since it needs the extra
        return importlib.import_module("jboot.sklearn")
    raise AttributeError(f"module 'jboot' has no attribute {name!r}")
