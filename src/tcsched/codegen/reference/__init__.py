"""The reference back end, which interprets statements."""
