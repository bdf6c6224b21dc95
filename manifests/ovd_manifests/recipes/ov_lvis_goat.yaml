extends: ov_lvis_baseline
goat: {weight: 1}
