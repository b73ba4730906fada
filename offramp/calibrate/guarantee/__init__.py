"""The statistical test behind every certificate. Arrays go in, and verdicts come out."""
