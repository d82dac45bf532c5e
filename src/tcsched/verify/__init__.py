"""The verifier, which proves that a tree computes its program."""
