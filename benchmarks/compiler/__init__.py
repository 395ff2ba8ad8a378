"""What XLA's GPU compiler makes of the papers' rounds, on a machine without a GPU."""
