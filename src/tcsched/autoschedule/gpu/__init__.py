"""The schedule space for GPUs, and the model that picks the default from it."""
