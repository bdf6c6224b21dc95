"""A reader for each annotation format. All of them return a `Source`."""
