"""Reading samples in three steps: decode a table, give its columns roles, and preprocess."""
