# From a run of ov_coco_base_clip.
extends: ov_coco_full
model: {backbone: {name: clip-rn50}}
