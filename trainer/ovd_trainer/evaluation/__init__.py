"""Scoring a detector on shards. Nothing here depends on the detector."""
