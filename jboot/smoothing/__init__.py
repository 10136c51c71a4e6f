"""Kernel regression: local polynomials, bandwidth selectors and bands."""
