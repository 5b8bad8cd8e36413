"""Computing images' features, and the store that keeps them."""
