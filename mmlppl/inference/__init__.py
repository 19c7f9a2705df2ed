"""Fitting, sampling, evidence and persistence, independent of any particular model family."""
