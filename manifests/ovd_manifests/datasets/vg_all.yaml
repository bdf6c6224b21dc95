# All of Visual Genome. It overlaps LVIS's validation images and rare classes: see vg_dedup.
format: visual_genome
annotations: "{data}/vg/objects.json"
images: ["{data}/vg/VG_100K", "{data}/vg/VG_100K_2"]
merge_iou: 0.9
text_encoder: ViT-L-14
downloads:
  - https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/objects.json.zip
  - https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/image_data.json.zip
  - https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip
  - https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip
