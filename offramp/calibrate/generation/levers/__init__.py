"""The table of a generator's levers, in the order in which they propose plans."""

from offramp.calibrate.generation.levers import beams, drafts, exits, precision, screen, static_exit

LEVERS = tuple(file.LEVER for file in (screen, precision, beams, exits, static_exit, drafts))
