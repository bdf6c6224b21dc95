"""ovd-pipeline doctor: whether this machine captions and embeds correctly, and how fast."""
