from anysize.plan.settings import ParameterRule as ParameterRule  # MOVED
from anysize.plan.settings import TrainSettings as TrainSettings  # MOVED
