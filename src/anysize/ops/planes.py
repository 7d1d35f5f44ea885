from anysize.ops.memory import add_resized_ as add_resized_  # MOVED
from anysize.ops.memory import conv1x1 as conv1x1  # MOVED
from anysize.ops.memory import group_norm_ as group_norm_  # MOVED
