# OV-COCO's training set: the boxes of the 48 base classes, and the images that have any.
extends: ov_coco_val
annotations: "{data}/coco/annotations/instances_train2017.json"
images: "{data}/coco/train2017"
remove_novel: true
downloads:
  - url: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
    into: "{data}/coco"
    gives: annotations/instances_train2017.json
  - url: http://images.cocodataset.org/zips/train2017.zip
    into: "{data}/coco"
    gives: train2017
