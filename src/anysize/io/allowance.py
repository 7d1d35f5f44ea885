from anysize.io.memory import MAX_IO_BYTES, MIN_IO_BYTES, limit_cache_bytes, limit_io_memory
from anysize.io.memory import buffer_bytes as buffer_bytes  # MOVED
from anysize.io.memory import is_memory_tight as is_memory_tight  # MOVED
from anysize.io.memory import overlay_bytes as overlay_bytes  # MOVED
from anysize.io.memory import whole_image_bytes as whole_image_bytes  # MOVED

LEAST_IO_BYTES = MIN_IO_BYTES  # MOVED
USUAL_IO_BYTES = MAX_IO_BYTES  # MOVED
io_memory = limit_io_memory  # MOVED
within_allowance = limit_cache_bytes  # MOVED
