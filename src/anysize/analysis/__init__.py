"""What is derived from predicted objects: their measurements, and their identities through depth and time."""
