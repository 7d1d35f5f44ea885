"""Moved."""

from anysize.formats.masks.names import find_split_lists, read_split_list

find_lists = find_split_lists  # MOVED
listed = read_split_list  # MOVED
