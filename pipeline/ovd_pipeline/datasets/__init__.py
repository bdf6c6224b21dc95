"""Readers: from a dataset as its publisher or a labelling tool wrote it to image records.

A dataset passes through these modules in turn:

    spec        the DATASET argument and the options, as settings
    exports     its format, its annotation file and its image folders
    formats/    one split's records, as written
    selection   which objects are kept, and under what names
    plan        each kept image with its file, found by `image_files`
    survey      how the boxes lie on the pixels, from the whole dataset's evidence
    loading     one image's pixels, and its boxes in them

What bears on a box, a class or a split is either understood or refused. It is never guessed.
"""
