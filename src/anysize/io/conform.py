from anysize.io.views import conform as conform  # MOVED
from anysize.io.views import convert_bands

with_bands = convert_bands  # MOVED
