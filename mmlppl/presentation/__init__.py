"""Plots, reports and the command line. This layer formats results and does not compute them."""
