"""The recipes of docs/shipping.md fit the files and the defaults that they rest on."""

import re
from fnmatch import fnmatch

import yaml

from offramp.serve.server import seconds_to_stop
from offramp.serve.service import Limits
from tests import ROOT

PAGE = (ROOT / "docs/shipping.md").read_text("utf-8")


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_both_dockerfiles_can_see_what_they_copy():
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    steps = re.findall(
        r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text() + block("dockerfile"), re.M
    )
    copied = " ".join(steps).split()
    assert {"offramp", "sst2-slim"} < set(copied)
    assert not [name for name in copied for pattern in ignored if fnmatch(name, pattern)]


def test_a_pod_has_a_key_and_the_time_to_leave_its_service_and_to_finish():
    pod = yaml.safe_load(block("yaml"))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert "OFFRAMP_API_KEY" in [each["name"] for each in container["env"]]
    program, seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    assert pod["terminationGracePeriodSeconds"] > int(seconds) + seconds_to_stop(Limits())
