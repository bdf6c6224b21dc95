# Each image's negatives are 50 classes, drawn by the root of their frequency. Shards: lvis_base.
extends: _baseline
negatives: {shared_images: 1, sampled_classes: 50, bank_size: 0}
