from anysize.metrics.semantic import confusion_matrix

count_pairs = confusion_matrix  # MOVED
