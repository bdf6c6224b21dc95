extends: ov_coco_baseline
nce: {weight: 0.2}
