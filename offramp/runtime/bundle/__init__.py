"""A bundle on disk: its documents, the checks on its files, and the migration of older ones."""
