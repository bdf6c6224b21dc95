extends: ov_lvis_base
steps: 180000
batch: 32
model: {backbone: {name: swin-b}}
augment: {max_side: 896}
negatives: {shared_images: 4}
optimizer: {lr: 0.0001}
run: {micro_batch: 4}
