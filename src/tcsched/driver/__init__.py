"""From a call to a kernel, for every target, fresh or from disk."""
