# Reduced detectors with every addition switched on. They fit a handful of images on a CPU in minutes.
steps: 1000
batch: 2
model:
  backbone: {name: resnet18.a1_in1k}
  train_proposals: [300, 100]
  test_proposals: [300, 100]
  proposal_nms: 0.7
  regions: 32
  foreground_share: 0.5
augment: {short_sides: [448], max_side: 672, crop: 0, flip: 0}
labels: {captions: 4, prompts: 12, ensemble_prompts: true}
negatives: {shared_images: 2, total_classes: 50, bank_size: 0}
goat: {weight: 1}
occ: {weight: 0.1}
alignment: {batch: 2, proposals: 4, augment: {short_sides: [48], max_side: 64, crop: 0}}
nce: {weight: 0.2}
optimizer: {lr: 0.002, slow_lr_factor: 1, clip_norm: 1, warmup_steps: 20, schedule: cosine}
test: {short_side: 448, max_side: 672, detections: 100, ensemble: embeddings}
run: {micro_batch: 1, checkpoint_every: 200}
