extends: _demo_open_corpus
model:
  kind: faster_rcnn
  backbone: {name: test_resnet.r160_in1k, frozen_stages: 3} # timm's smallest, since its last stage sees every region
  regions: 64
  anchor_sizes: [16, 32, 64, 128, 256]
  anchor_samples: 128
  pool_size: 6
