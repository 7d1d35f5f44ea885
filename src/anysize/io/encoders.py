from anysize.io.write import png_chunk as png_chunk  # MOVED
