"""Gaussian mixtures."""

from mmlppl.families.mixture.model import Mixture

__all__ = ["Mixture"]
