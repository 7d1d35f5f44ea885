from anysize.interop.huggingface.conversion import convert_transformers as convert_transformers  # MOVED
from anysize.interop.huggingface.files import is_transformers_source as is_transformers_source  # MOVED
