"""Moved."""

from anysize.data.sampling import ViewCrop
from anysize.data.sampling import ViewSampler as ViewSampler  # MOVED

Cut = ViewCrop  # MOVED
