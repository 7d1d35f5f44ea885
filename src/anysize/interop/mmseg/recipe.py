from anysize.interop.mmseg.conversion import read_recipe as read_recipe  # MOVED
