from anysize.io.tiff_metadata import find_sidecars

sidecars = find_sidecars  # MOVED
