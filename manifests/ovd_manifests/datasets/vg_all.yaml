# All of Visual Genome. It overlaps LVIS's validation images and rare classes: see vg_dedup.
format: visual_genome
annotations: "{data}/vg/objects.json"
images: ["{data}/vg/VG_100K", "{data}/vg/VG_100K_2"]
merge_iou: 0.9
text_encoder: ViT-L-14
downloads:
  - url: https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/objects.json.zip
    into: "{data}/vg"
    gives: objects.json
  - url: https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/image_data.json.zip
    into: "{data}/vg"
    gives: image_data.json
  - url: https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip
    into: "{data}/vg"
    gives: VG_100K
  - url: https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip
    into: "{data}/vg"
    gives: VG_100K_2
