# Region-word and image-caption alignment alone, from a run of ov_lvis_base. Caption shards: cc3m.
extends: ov_lvis_base
require_init: true
batch: 24 # with 96 caption images, one to four: about what the paper's eight GPUs hold
alignment:
  batch: 96
  shared_images: 16
  augment: {jitter: [0.5, 1.5], max_side: 640}
optimizer: {warmup_steps: 1000}
