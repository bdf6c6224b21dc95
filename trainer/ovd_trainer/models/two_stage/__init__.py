"""Faster R-CNN and CenterNet2: proposals, then regions scored against text."""
