from anysize.formats.rle import connected_components

pieces_of = connected_components  # MOVED
