"""Flax models, and adapters for the models that users bring."""
