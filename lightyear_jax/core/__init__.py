"""Pytrees, random keys, options and errors."""
