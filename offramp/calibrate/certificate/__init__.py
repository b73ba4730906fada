"""Writes the outcome of a calibration into its bundle."""
