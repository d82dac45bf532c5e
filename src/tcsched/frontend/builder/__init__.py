"""`Compute` and `Reduce`: programs written as Python functions."""
