"""Heads, which predict from feature maps and compute their losses."""
