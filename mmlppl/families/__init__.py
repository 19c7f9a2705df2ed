"""One declaration for each kind of model."""
