# From CLIP RN50's image tower, or with --set backbone_weights=FILE from RegionCLIP's.
extends: ov_coco_base
model: {backbone: {name: clip-rn50}}
optimizer: {slow_lr_factor: 0.1, clip_value: 1}
