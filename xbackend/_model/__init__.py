"""The one walk over the layers and tensors of a model."""
