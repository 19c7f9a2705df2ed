"""Group effects outside the Gaussian family, integrated level by level."""
