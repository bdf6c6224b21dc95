# For a thousand images and no cluster: frozen CLIP RN50 names the regions that two small heads find.
# Pseudo captions are used if the shards have them.
text_encoder: RN50
steps: 2000
batch: 2
model:
  kind: frozen_clip
  backbone: {name: clip-rn50, frozen_stages: 4}
augment: {short_sides: [352, 384, 416, 448], max_side: 640, crop: 0, zoom: 0.5}
labels: {captions: 4, prompts: 12, ensemble_prompts: true}
negatives: {shared_images: 2, total_classes: 50, bank_size: 0}
alignment: {proposals: 16, augment: {short_sides: [256], max_side: 384, crop: 0}}
optimizer: {kind: muon, lr: 0.001, weight_decay: 0.05, clip_norm: 5, warmup_steps: 30, schedule: cosine}
test: {short_side: 416, max_side: 640, detections: 100, ensemble: embeddings}
run: {micro_batch: 1, checkpoint_every: 200}
