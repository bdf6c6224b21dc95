"""`detect` over files, folders and videos: listing them, resuming, and writing pictures and datasets."""
