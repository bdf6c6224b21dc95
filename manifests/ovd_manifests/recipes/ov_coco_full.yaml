# The whole method: GOAT, OCC and NCE.
extends: [ov_coco_goat, ov_coco_occ_nce]
