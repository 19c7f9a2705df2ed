"""Gaussian noise that is correlated within series of rows."""
