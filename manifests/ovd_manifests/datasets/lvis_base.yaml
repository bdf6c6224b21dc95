# LVIS v1's training set without the boxes of the 337 rare classes. Their images stay.
extends: lvis_val
annotations: "{data}/lvis/lvis_v1_train.json"
remove_novel: true
text_encoder: ViT-L-14
downloads:
  - url: https://dl.fbaipublicfiles.com/LVIS/lvis_v1_train.json.zip
    into: "{data}/lvis"
    gives: lvis_v1_train.json
  - url: http://images.cocodataset.org/zips/train2017.zip
    into: "{data}/coco"
    gives: train2017
