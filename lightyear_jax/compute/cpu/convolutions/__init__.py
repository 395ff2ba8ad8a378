"""Ways to convolve [images, ..., channels] with [..., channels / groups, filters]."""
