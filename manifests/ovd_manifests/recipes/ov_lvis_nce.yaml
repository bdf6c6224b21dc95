extends: ov_lvis_baseline
nce: {weight: 0.3}
