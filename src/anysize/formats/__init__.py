"""Label formats: detecting, reading and writing them."""
