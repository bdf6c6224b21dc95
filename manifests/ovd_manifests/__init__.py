"""The contract between the pipeline and the trainer: stored formats, conventions and settings."""
