"""The style-conditioned captioner of PCL: a CLIP image embedding and a style phrase, continued by GPT-2."""
