"""torch's threads must not spin against other work."""

SCRIPT = """
import os, sys
os.environ.pop("OMP_WAIT_POLICY", None)
os.environ["OMP_DISPLAY_ENV"] = "verbose"
os.dup2(1, 2)
if sys.argv[1:]:
    import torch
from offramp.export.openmp import import_torch, small_steps
import_torch()
import torch
torch.set_num_threads(2)
with small_steps():
    inside = torch.get_num_threads()
print(inside, torch.get_num_threads(), "OMP_WAIT_POLICY" in os.environ)
"""


def test_they_sleep_where_the_export_is_first_to_import_torch(python):
    said = python(SCRIPT)
    assert "GOMP_SPINCOUNT = '0'" in said
    assert said.endswith("2 2 False")


def test_otherwise_small_steps_get_one_thread(python):
    assert python(SCRIPT, "imported").endswith("1 2 False")
