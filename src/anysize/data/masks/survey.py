from anysize.data.survey import SurveyedImage
from anysize.data.validation_split import make_holdout

Entry = SurveyedImage  # MOVED
held_out = make_holdout  # MOVED
