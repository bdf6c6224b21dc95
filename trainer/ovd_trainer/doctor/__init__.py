"""ovd-trainer doctor: whether this machine trains correctly, and how fast."""
