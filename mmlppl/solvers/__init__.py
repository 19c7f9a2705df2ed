"""Linear algebra for Gaussian models at given hyperparameters. Arrays in, arrays out."""
