"""Probabilistic principal component analysis."""

from mmlppl.families.ppca.model import PPCA

__all__ = ["PPCA"]
