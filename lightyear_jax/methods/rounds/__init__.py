"""The kinds of round, and what their rules are given."""
