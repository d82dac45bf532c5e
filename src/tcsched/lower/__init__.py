"""Lowering: from a tree to plain statements."""
