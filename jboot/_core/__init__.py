"""Validation, compilation, batching and the numerical primitives that all estimators share."""
