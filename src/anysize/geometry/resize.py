from anysize.geometry.sizes import Resize as Resize  # MOVED
from anysize.geometry.sizes import scale_size

scaled = scale_size  # MOVED
