"""From a checkpoint and any picture to detections."""
