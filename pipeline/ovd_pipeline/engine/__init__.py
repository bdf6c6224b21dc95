"""Running numbered units of work on Ray, and resuming them. It knows no job."""
