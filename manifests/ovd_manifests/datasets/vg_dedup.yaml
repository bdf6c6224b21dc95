# Visual Genome without LVIS's validation images and rare classes.
extends: vg_all
lvis_val: "{data}/lvis/lvis_v1_val.json"
keep_names: [skyscraper]  # not a kind of scraper
downloads:
  - https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/objects.json.zip
  - https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/image_data.json.zip
  - https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip
  - https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip
  - https://dl.fbaipublicfiles.com/LVIS/lvis_v1_val.json.zip
