# LVIS v1's validation set, whole. Its images come from both of COCO's folders.
format: coco
benchmark: lvis
annotations: "{data}/lvis/lvis_v1_val.json"
images: ["{data}/coco", "{data}/coco/train2017", "{data}/coco/val2017"]
downloads:
  - url: https://dl.fbaipublicfiles.com/LVIS/lvis_v1_val.json.zip
    into: "{data}/lvis"
    gives: lvis_v1_val.json
  - url: http://images.cocodataset.org/zips/train2017.zip
    into: "{data}/coco"
    gives: train2017
  - url: http://images.cocodataset.org/zips/val2017.zip
    into: "{data}/coco"
    gives: val2017
