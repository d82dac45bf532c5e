"""Statements to results or to code."""
