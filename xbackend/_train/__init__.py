"""`xb.train`: wrapping, optimizers, precision and freezing."""
