from anysize.interop import maskrcnn_benchmark

recipe = maskrcnn_benchmark  # MOVED
