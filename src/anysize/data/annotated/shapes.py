from anysize.formats.shapes import _fill

fill = _fill  # MOVED
