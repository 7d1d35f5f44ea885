from anysize.methods.settings import KeypointSettings as KeypointSettings  # MOVED
