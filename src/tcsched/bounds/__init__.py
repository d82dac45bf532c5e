"""Bounds inference, and the interface to isl."""
