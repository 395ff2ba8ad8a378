"""Local optimisation, losses and metrics."""
