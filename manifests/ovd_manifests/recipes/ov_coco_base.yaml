# Faster R-CNN C4 on the 48 base classes. Shards: ov_coco.
extends: _open_corpus
batch: 16
model:
  kind: faster_rcnn
  backbone: {name: resnet50.a1_in1k, frozen_stages: 1}
augment: {short_sides: [800], crop: 0}
negatives: {shared_images: 2, total_classes: 48}
optimizer: {kind: sgd, lr: 0.02, slow_lr_factor: 1, decay_steps: [60000, 80000]}
test: {detections: 100}
run: {micro_batch: 2}
