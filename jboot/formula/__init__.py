"""Robust and kernel regression from a formula and a data frame, through formulaic."""

from jboot.formula.estimators import kernel_regression, lts, lws, mm, ols, soft_lws, trimming_path

__all__ = ["kernel_regression", "lts", "lws", "mm", "ols", "soft_lws", "trimming_path"]
