# Visual Genome without LVIS's validation images and rare classes.
extends: vg_all
lvis_val: "{data}/lvis/lvis_v1_val.json"
keep_names: [skyscraper]  # not a kind of scraper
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
  - url: https://dl.fbaipublicfiles.com/LVIS/lvis_v1_val.json.zip
    into: "{data}/lvis"
    gives: lvis_v1_val.json
