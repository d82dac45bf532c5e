"""Locks, memo tables, timing and whole-file writes, which know nothing of compilers."""
