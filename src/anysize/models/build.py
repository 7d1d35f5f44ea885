from anysize.models.network import build_network as build_network  # MOVED
from anysize.models.network import fill_defaults

with_defaults = fill_defaults  # MOVED
