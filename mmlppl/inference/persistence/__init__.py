"""Saved fits: one netCDF file with ArviZ's groups, a group ``mmlppl`` with the rest, and a checksum at its end."""
