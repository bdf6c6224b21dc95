# From a run of ov_lvis_base_swin_b.
extends: ov_lvis_full
batch: 16
model: {backbone: {name: swin-b}}
augment: {max_side: 896}
negatives: {shared_images: 4}
alignment: {batch: 64, proposals: 5, word_weight: 0.05, augment: {max_side: 448}}
run: {micro_batch: 4}
