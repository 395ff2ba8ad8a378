"""Using a finished run: its models, their predictions, and their export."""
