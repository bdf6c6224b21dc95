"""Two-stage Deformable DETR with a cosine head."""
