from anysize.metrics.base import Scorer as Scorer  # MOVED
from anysize.metrics.base import Scores as Scores  # MOVED
from anysize.tasks import Task as Task  # MOVED
