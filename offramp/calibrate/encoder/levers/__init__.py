"""The table of an encoder's levers, in the order in which they propose plans."""

from offramp.calibrate.encoder.levers import (
    exits,
    fp32_layers,
    gate,
    merging,
    precision,
    pruning,
    rerun,
    student,
)

FILES = precision, fp32_layers, pruning, merging, exits, student, rerun, gate
LEVERS = tuple(file.LEVER for file in FILES)
