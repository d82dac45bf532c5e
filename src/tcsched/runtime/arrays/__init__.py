"""Arrays of every library: their layouts, their checks and their allocation."""
