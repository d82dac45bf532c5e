"""Scheduling primitives: pure functions from a tree to a tree, which the verifier then proves."""
