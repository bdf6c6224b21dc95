extends: [ov_coco_occ, ov_coco_nce]
