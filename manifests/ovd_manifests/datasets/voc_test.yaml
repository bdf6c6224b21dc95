# PASCAL VOC 2007's test set, for transfer evaluation.
format: voc
benchmark: voc
annotations: "{data}/voc/VOCdevkit/VOC2007"
split: test
downloads:
  - url: http://host.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
    into: "{data}/voc"
    gives: VOCdevkit/VOC2007/ImageSets/Main/test.txt
