# The paper's baseline: one label for each class, and repeat-factor sampling. Its shards need mean_prompt=true.
extends: _pcl
labels: {mean_prompt: true, captions: 0, prompts: 0}
data: {repeat_threshold: 0.001}
