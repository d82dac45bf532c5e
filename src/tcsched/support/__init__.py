"""Locks, bounded tables and whole-file writes, which know nothing of compilers."""
