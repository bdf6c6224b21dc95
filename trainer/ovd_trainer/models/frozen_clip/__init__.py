"""Small heads on a frozen CLIP, for measuring classes that no part has had boxes for."""
