# A reduced detector that fits a handful of images on a CPU in minutes. It shows that training works.
steps: 800
batch: 2
model:
  backbone: {name: resnet18.a1_in1k, frozen_stages: 4}
  width: 64
  heads: 4
  feed_forward: 256
  encoder_layers: 1
  decoder_layers: 2
  queries: 50
  dropout: 0
augment: {short_sides: [224], max_side: 384, crop: 0, flip: 0}
optimizer: {lr: 0.002, warmup_steps: 30, schedule: cosine}
test: {short_side: 224, max_side: 384, detections: 100}
run: {checkpoint_every: 200}
