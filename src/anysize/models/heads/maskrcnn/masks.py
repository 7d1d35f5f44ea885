from anysize.models.heads.maskrcnn.roi_heads import Detections as Detections  # MOVED
