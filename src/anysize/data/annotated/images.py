from anysize.io.open import open_stored as open_stored  # MOVED
