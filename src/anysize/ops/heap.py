from anysize.ops.memory import keep_freed_memory as keep_freed_memory  # MOVED
from anysize.ops.memory import release_freed_memory as release_freed_memory  # MOVED
