# OV-COCO's test set (Bansal et al. 2018; Zareian et al. 2021): the 65 classes, and the images that have any.
format: coco
benchmark: ov_coco
annotations: "{data}/coco/annotations/instances_val2017.json"
images: "{data}/coco/val2017"
remove_empty_images: true
novel_classes: [
  airplane, bus, cat, dog, cow, elephant, umbrella, tie, snowboard, skateboard, cup, knife, cake, couch,
  keyboard, sink, scissors,
]
base_classes: [
  person, bicycle, car, motorcycle, train, truck, boat, bench, bird, horse, sheep, bear, zebra, giraffe,
  backpack, handbag, suitcase, frisbee, skis, kite, surfboard, bottle, fork, spoon, bowl, banana, apple,
  sandwich, orange, broccoli, carrot, pizza, donut, chair, bed, toilet, tv, laptop, mouse, remote, microwave,
  oven, toaster, refrigerator, book, clock, vase, toothbrush,
]
downloads:
  - url: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
    into: "{data}/coco"
    gives: annotations/instances_val2017.json
  - url: http://images.cocodataset.org/zips/val2017.zip
    into: "{data}/coco"
    gives: val2017
