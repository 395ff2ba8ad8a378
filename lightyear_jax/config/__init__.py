"""From text to one validated config, a sweep's grid, and a run's identity."""
