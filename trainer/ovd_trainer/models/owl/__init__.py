"""OWL-ViT and OWLv2: a pretrained detector that stays as it is, and an expert for each run that it learns."""
