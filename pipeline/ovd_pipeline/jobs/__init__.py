"""The three jobs. None imports another."""
