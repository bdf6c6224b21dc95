extends: pcl_vg
labels: {prompts: 0}
