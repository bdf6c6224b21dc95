extends: ov_coco_baseline
goat: {weight: 1}
