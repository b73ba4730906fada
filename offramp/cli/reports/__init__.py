"""What the commands print for a person to read."""
