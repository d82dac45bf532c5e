"""Arrays in and out, loading code, threads and the kernel cache."""
