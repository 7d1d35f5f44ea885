from anysize.api.probing import add_module_to_request, remember_trained_module
from anysize.api.probing import open_module as open_module  # MOVED

remember = remember_trained_module  # MOVED
training_request = add_module_to_request  # MOVED
