"""The machine that a process runs on: its files, its terminal, and users' code."""
