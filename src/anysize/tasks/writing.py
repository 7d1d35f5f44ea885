from anysize.tasks.writer import Outputs as Outputs  # MOVED
from anysize.tasks.writer import SpooledLines
from anysize.tasks.writer import Writer as Writer  # MOVED

Part = SpooledLines  # MOVED
