"""Files of weights: those that others publish, and those that a run exports."""
