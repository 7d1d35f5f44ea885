from anysize.models.custom import CustomBackbone, CustomHead, attach_module, use_module

OwnBackbone = CustomBackbone  # MOVED
OwnHead = CustomHead  # MOVED
attach = attach_module  # MOVED
lent = use_module  # MOVED
