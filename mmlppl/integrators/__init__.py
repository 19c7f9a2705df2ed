"""Weighted nodes over a density's arguments, with the error of their integral. Arrays in, arrays out."""
