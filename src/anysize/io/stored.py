from anysize.io.source import StoredImage

Stored = StoredImage  # MOVED
