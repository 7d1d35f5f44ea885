from functools import partial

from anysize.tasks import get_task

SemanticTask = partial(get_task, "semantic")  # MOVED
