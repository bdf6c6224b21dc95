"""The offline pipeline: annotations in, shards and corpora out."""
