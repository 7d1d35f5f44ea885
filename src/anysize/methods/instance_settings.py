from anysize.methods.settings import InstanceSettings as InstanceSettings  # MOVED
