"""Each kind of source, decoded into a table. No reader decides what a column means."""
