# `finetune` on OWLv2, which is more accurate and takes nine times the arithmetic. It wants a GPU.
extends: finetune
model: {pretrained: google/owlv2-base-patch16-ensemble, fit: pad}
augment: {short_sides: [960], max_side: 960}
test: {short_side: 960, max_side: 960}
