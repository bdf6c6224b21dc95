# Pseudo Caption Labels (Cho et al.). Whatever is not set here is the trainer's default, which is the paper's.
text_encoder: ViT-L-14
labels: {require_captions: true}
