"""Folders of mask images: which mask belongs to which image, and what the values of the masks mean."""
