from anysize.drawing.pictures import overlay_size as overlay_size  # MOVED
from anysize.drawing.pictures import render_image

picture = render_image  # MOVED
