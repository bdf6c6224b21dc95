"""From shards to batches, labels and negatives. Nothing here depends on the detector."""
