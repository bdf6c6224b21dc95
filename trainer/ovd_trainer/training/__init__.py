"""The training run. Nothing here depends on the detector."""
