# Negatives are as for PCL. Shards: vg_dedup, or vg_all for the paper's "VG, all" row.
extends: _baseline
