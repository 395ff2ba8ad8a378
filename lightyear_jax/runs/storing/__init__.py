"""A run's folder, its checkpoints, and the upgrade of earlier formats."""
