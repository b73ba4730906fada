"""The student and the gate, which read nothing but an input's tokens."""
