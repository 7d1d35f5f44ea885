"""Moved."""

from anysize.data.statistics import centre_window, measure_object_sizes

middle = centre_window  # MOVED
object_sides = measure_object_sizes  # MOVED
