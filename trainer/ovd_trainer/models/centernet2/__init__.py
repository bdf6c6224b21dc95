"""CenterNet2, with a mask head."""
