# The whole method: GOAT, OCC and NCE.
extends: [ov_lvis_goat, ov_lvis_occ_nce]
