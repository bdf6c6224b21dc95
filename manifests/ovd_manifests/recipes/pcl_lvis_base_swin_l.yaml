extends: pcl_lvis_base
model: {backbone: {name: swin-l}}
