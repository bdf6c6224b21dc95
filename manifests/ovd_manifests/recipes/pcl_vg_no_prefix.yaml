# The difference is in the captions, which need not begin with the name.
extends: pcl_vg
labels: {made_with: {prefix: none}}
