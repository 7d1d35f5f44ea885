from anysize.interop.mmseg.conversion import convert_mmseg as convert_mmseg  # MOVED
