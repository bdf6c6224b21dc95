# Region-word and image-caption alignment alone, from a run of ov_coco_base. Caption shards: coco_captions.
extends: ov_coco_base
require_init: true
batch: 8 # on average, four of the paper's eight GPUs hold 2 images with boxes, and four hold 8 with captions
alignment:
  batch: 32
  shared_images: 8
  augment: {short_sides: [400], max_side: 667, crop: 0}
optimizer: {slow_lr_factor: 0.1, clip_value: 1}
