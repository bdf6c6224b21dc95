# What the Open Corpus paper's (Wang et al.) two detectors share: one frozen embedding for each class.
# --set labels.captions=16 --set labels.prompts=4 trains on pseudo captions instead.
text_encoder: RN50
steps: 90000
labels: {captions: 0, prompts: 1, ensemble_prompts: true, require_captions: true}
negatives: {bank_size: 0}
optimizer: {clip_norm: null, warmup_steps: 1000}
test: {ensemble: embeddings}
