"""Regression: a likelihood, and blocks of columns that have Gaussian priors given a few scales."""

from mmlppl.families.regression.model import Logistic, Regression

__all__ = ["Logistic", "Regression"]
