"""How labels become training targets, and how network outputs become predictions."""
