# PCL with Swin-T. Shards: captions of lvis_base.
extends: _pcl
