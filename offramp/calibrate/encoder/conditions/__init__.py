"""The further conditions of a promise: one for each label, and one for the first place."""
