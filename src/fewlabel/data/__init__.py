"""Files to tensors: finding images, reading labels, decoding once."""
