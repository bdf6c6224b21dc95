"""Faster R-CNN C4."""
