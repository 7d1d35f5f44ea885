from anysize.geometry.sizes import Size as Size  # MOVED
from anysize.geometry.sizes import Window as Window  # MOVED
from anysize.geometry.sizes import describe as describe  # MOVED
from anysize.geometry.sizes import round_up as round_up  # MOVED
