# COCO's training images with their captions and the concepts in them, for region-word alignment.
format: coco_captions
annotations: "{data}/coco/annotations/captions_train2017.json"
images: "{data}/coco/train2017"
downloads:
  - url: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
    into: "{data}/coco"
    gives: annotations/captions_train2017.json
  - url: http://images.cocodataset.org/zips/train2017.zip
    into: "{data}/coco"
    gives: train2017
