# CenterNet2 on the 866 base classes. Shards: lvis_base, made with --set text_encoder=RN50.
extends: _open_corpus
batch: 64
model:
  kind: centernet2
  backbone: {name: resnet50.a1_in1k, frozen_stages: 0}
augment: {jitter: [0.1, 2], max_side: 640}
data: {repeat_threshold: 0.001}
negatives: {shared_images: 8, total_classes: 49} # background is the federated loss's fiftieth
optimizer: {slow_lr_factor: 1, clip_value: 1, warmup_steps: 10000, schedule: cosine}
run: {micro_batch: 8}
