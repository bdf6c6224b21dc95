extends: pcl_vg
model: {backbone: {name: swin-l}}
