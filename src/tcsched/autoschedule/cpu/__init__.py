"""The schedule space for CPUs, and its cost model."""
