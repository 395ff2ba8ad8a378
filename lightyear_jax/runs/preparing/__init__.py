"""From a config and its data to a method that is ready to run."""
