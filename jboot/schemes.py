"""Resampling schemes. Pass one as `scheme=`, or subclass `Scheme` to define your own."""

from jboot._resampling.blocks import CircularBlock, MovingBlock, Stationary
from jboot._resampling.groups import Cluster, Stratified
from jboot._resampling.regression_schemes import Linearised, Residual, Wild
from jboot._resampling.schemes import (
    Bayesian,
    Iid,
    Independent,
    MOutOfN,
    Parametric,
    Scheme,
    Subsampling,
)

__all__ = [
    "Bayesian",
    "CircularBlock",
    "Cluster",
    "Iid",
    "Independent",
    "Linearised",
    "MOutOfN",
    "MovingBlock",
    "Parametric",
    "Residual",
    "Scheme",
    "Stationary",
    "Stratified",
    "Subsampling",
    "Wild",
]
