"""Checks, comparisons and cross-validation."""
