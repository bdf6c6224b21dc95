"""Self-contained HTML pages about finished outputs."""
