"""Particular layouts of masks, and the checks that follow pairing by name."""
