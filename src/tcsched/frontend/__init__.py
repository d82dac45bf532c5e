"""The front ends, which turn what a user writes into a `Program`."""
