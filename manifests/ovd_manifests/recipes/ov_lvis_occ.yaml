extends: ov_lvis_baseline
occ: {weight: 0.2}
