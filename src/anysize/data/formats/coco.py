from anysize.formats.coco import annotations_digest as annotations_digest  # MOVED
