"""Preparing, running, saving and reopening experiments and sweeps."""
