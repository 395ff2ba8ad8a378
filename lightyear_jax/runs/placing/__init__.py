"""Fitting a run to its devices: how many it takes, its memory, and its compiled programs."""
