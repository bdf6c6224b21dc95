"""The stages of `captions` and `shards`. Each is a plain class that turns a unit number into files."""
