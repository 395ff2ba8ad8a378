"""Each kind of file or folder that a dataset is read from."""
