"""Sources of images, their partition among clients, and the padded client arrays."""
