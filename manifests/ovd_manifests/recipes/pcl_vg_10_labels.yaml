extends: pcl_vg
labels: {captions: 8, prompts: 2}
