from anysize.io.text import use_encoding

legacy_encoding = use_encoding  # MOVED
