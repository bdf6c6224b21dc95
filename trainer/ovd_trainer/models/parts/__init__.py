"""The parts that detectors share."""
