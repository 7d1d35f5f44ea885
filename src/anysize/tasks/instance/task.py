from functools import partial

from anysize.tasks import get_task

InstanceTask = partial(get_task, "instance")  # MOVED
