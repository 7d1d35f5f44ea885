"""A user's own module: finding the sizes that it takes, and making it take all others."""
