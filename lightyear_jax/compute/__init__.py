"""Mapping over clients, samples and devices, and reading traced programs."""
