extends: [ov_lvis_occ, ov_lvis_nce]
