"""Checks of schedules against the reference."""
