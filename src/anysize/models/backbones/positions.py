from anysize.models.backbones.transformer import CLASS_ROWS as CLASS_ROWS  # MOVED
from anysize.models.backbones.transformer import resample_absolute as resample_absolute  # MOVED
from anysize.models.backbones.transformer import resample_relative as resample_relative  # MOVED
from anysize.models.backbones.transformer import resample_rows as resample_rows  # MOVED
