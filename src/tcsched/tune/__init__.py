"""The schedule space and the cost model that picks the default schedule from it."""
