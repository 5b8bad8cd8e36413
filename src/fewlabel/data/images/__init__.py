"""Finding images and decoding them."""
