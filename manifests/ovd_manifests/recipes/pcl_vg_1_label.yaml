# One of the 20, fixed for each object: a caption 80% of the time.
extends: pcl_vg
labels: {keep: 1}
