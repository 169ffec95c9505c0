"""Source to live module, weights and inference. The layer that imports torch."""
