"""Readers: from a dataset as its publisher or a labelling tool wrote it to image records."""
