from anysize.interop.mmseg.weights import to_mmseg_name

source_name = to_mmseg_name  # MOVED
