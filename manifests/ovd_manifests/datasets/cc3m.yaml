# Conceptual Captions, as `img2dataset --output_format webdataset` leaves it, for region-word alignment.
format: webdataset
annotations: "{data}/cc3m"
downloads:
  - https://ai.google.com/research/ConceptualCaptions/download
  - https://github.com/rom1504/img2dataset/blob/main/dataset_examples/cc3m.md
