extends: _demo_open_corpus
model:
  kind: centernet2
  backbone: {frozen_stages: 4}
  width: 32
  convolutions: 2
  head_width: 128
