"""Formula parsing and design matrix construction."""
