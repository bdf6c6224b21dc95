"""`captions` and `shards`: from a dataset to training shards."""
