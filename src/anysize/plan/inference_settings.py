from anysize.plan.settings import InferenceSettings as InferenceSettings  # MOVED
