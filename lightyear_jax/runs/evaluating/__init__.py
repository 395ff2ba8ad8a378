"""Scores of a state: for each round, and at the end by client, site and class."""
