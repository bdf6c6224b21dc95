# For a thousand images and no cluster: a small CenterNet2 on frozen CLIP RN50, which keeps its own opinion
# of each region. Pseudo captions are used if the shards have them.
text_encoder: RN50
steps: 2400
batch: 2
model:
  kind: centernet2
  backbone: {name: clip-rn50, frozen_stages: 4}
  zero_shot: {}
  width: 64
  convolutions: 2
  head_width: 256
  stage_ious: [0.5]
  masks: false
  train_proposals: [300, 200]
  test_proposals: [300, 100]
  proposal_nms: 0.7
  regions: 48
  foreground_share: 0.5
  logit_bias: -12 # CLIP's cosines lie around 0.2
augment: {short_sides: [256, 288, 320, 352], max_side: 512, crop: 0}
labels: {captions: 4, prompts: 12, ensemble_prompts: true}
negatives: {shared_images: 2, total_classes: 50, bank_size: 0}
alignment: {proposals: 16, augment: {short_sides: [256], max_side: 384, crop: 0}}
optimizer: {lr: 0.002, clip_norm: 1, warmup_steps: 20, schedule: cosine}
test: {short_side: 384, max_side: 640, detections: 100, ensemble: embeddings}
run: {micro_batch: 1, checkpoint_every: 200}
