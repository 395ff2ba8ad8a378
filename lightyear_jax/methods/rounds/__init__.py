"""The core: the steps of a round, and what binds a method to a run."""
