# `finetune` with the image tower and the pretrained heads learning too, at the rate that OWL was trained at.
# It wants a GPU and thousands of images, and it changes the answers to every query.
extends: finetune
batch: 16
model: {tune: whole}
augment: {kept_views: 0}
negatives: {shared_images: 16}
optimizer: {kind: adamw, lr: 0.002, slow_lr_factor: 0.025, weight_decay: 0, clip_norm: 1, warmup_steps: 100}
