"""The CLIP space: its towers, prompts, concepts, clusters and neighbours."""
