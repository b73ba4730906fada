"""How the plans of an encoder are built, run and timed."""
