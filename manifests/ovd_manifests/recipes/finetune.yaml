# For your own classes, from ten images up: pretrained OWL-ViT stays frozen, and small heads are added to it.
# The heads learn descriptions too, if the shards have them.
steps: 0
batch: 4
keep_best: true
model: {kind: owl, pretrained: google/owlvit-base-patch32}
augment: {short_sides: [768], max_side: 768, jitter: [0.7, 1.3], kept_views: 200}
labels: {captions: 0, prompts: 1}
negatives: {shared_images: 4, total_classes: 100, bank_size: 0}
optimizer: {kind: muon, lr: 0.0045, slow_lr_factor: 0.02, weight_decay: 0.05, clip_norm: 5, warmup_steps: 30, schedule: cosine}
test: {short_side: 768, max_side: 768}
run: {evaluate_every: 0, compile: false}
