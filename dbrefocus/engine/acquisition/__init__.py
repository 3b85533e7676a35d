"""Descriptions of a recording: the probe, the transmits, the raw buffer and the calibration."""
