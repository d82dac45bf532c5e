"""Loads machine code and calls it, on a pool of threads."""
