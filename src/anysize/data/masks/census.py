"""Moved."""

from anysize.formats.masks.values import MaskScan, scan_masks

Census = MaskScan  # MOVED
take_census = scan_masks  # MOVED
