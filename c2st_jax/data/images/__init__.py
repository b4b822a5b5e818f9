"""Image arrays and image files, to batches of one size, layout and range of values."""
