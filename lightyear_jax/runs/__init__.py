"""Configs, the runner, checkpoints, sweeps and reports: the only code that writes results."""
