# PCL with Swin-T. Shards: captions of vg_dedup, or of vg_all for the paper's "VG, all" row.
extends: _pcl
