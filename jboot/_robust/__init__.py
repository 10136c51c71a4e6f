"""Least weighted squares: weights, search, relaxation, fits and their bootstrap."""
