# GOAT with no corpus: the base classes in training, and all queried classes in testing.
extends: ov_coco_goat
goat: {train_vectors: classes, test_vectors: queries}
