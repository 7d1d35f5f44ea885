"""Moved."""

from anysize.data.groups.holdout import FEWEST_TO_HOLD_OUT as FEWEST_TO_HOLD_OUT  # MOVED
from anysize.data.groups.holdout import hold_out as hold_out  # MOVED
from anysize.data.groups.holdout import hold_out_images as hold_out_images  # MOVED
from anysize.data.groups.holdout import split_by_region as split_by_region  # MOVED
