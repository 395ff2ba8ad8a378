"""The pixels of one file, with the range and the place that it declares."""
