"""The default schedule: a space of named decisions, and the cost models that pick from it."""
