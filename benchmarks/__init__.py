"""Speed and quality, each beside its baseline. Run with `make bench`."""
