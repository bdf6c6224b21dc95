# The difference is in the captions, whose crops are the bare boxes.
extends: pcl_vg
labels: {made_with: {margin: 0}}
