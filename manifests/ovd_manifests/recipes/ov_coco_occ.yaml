extends: ov_coco_baseline
occ: {weight: 0.1}
