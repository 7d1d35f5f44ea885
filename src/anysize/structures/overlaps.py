from anysize.structures.boxes import box_areas as box_areas  # MOVED
from anysize.structures.boxes import find_overlaps
from anysize.structures.boxes import shared_box_areas as shared_box_areas  # MOVED
from anysize.structures.objects import find_covered, find_duplicates
from anysize.structures.objects import shared_mask_areas as shared_mask_areas  # MOVED

overlapping = find_overlaps  # MOVED
duplicates = find_duplicates  # MOVED
covered = find_covered  # MOVED
