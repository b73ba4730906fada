"""Where `offramp serve` may listen. Nothing here binds an address."""

import json
import re

import pytest
from click.testing import CliRunner

from offramp.cli.commands import cli
from offramp.serve import server
from tests import FORMATS, ROOT

BEYOND = ["0.0.0.0", "::", "", "0", "example.test", "192.0.2.7", "fe80::1", "::ffff:192.0.2.7"]


class WouldListen(BaseException):
    pass


@pytest.fixture
def outcome(monkeypatch):
    """The address that it goes on to bind, or else its error."""

    def listen(host, port):
        raise WouldListen(host)

    monkeypatch.setattr(server, "_listen", listen)
    # uvicorn would close this process's log handlers, and with them pytest's streams.
    monkeypatch.setattr("uvicorn.Config.configure_logging", lambda _: None)
    monkeypatch.setattr(server, "_allow_many_connections", lambda: None)
    monkeypatch.setattr(server.signal, "signal", lambda *_: None)

    def run(*flags, key=None, bundle=FORMATS / "7-slim" / "bundle"):
        try:
            done = CliRunner().invoke(
                cli, ["serve", str(bundle), *flags], env={"OFFRAMP_API_KEY": key}
            )
        except WouldListen as reached:
            return reached.args
        return f"{done.exception} {done.output}"

    return run


@pytest.mark.parametrize("host", BEYOND)
def test_beyond_loopback_it_needs_a_key_before_it_loads(outcome, host, tmp_path):
    assert re.search("needs a key.*--no-auth", outcome("--host", host, bundle=tmp_path))
    assert "is empty" in outcome("--host", host, key="", bundle=tmp_path)
    assert "is empty" in outcome("--host", host, "--api-key", "", bundle=tmp_path)


def test_a_key_or_no_auth_lets_it_leave_loopback(outcome):
    anywhere = "--host", "0.0.0.0"
    assert outcome(*anywhere, key="k") == ("0.0.0.0",)
    assert outcome(*anywhere, "--api-key", "k") == ("0.0.0.0",)
    assert outcome(*anywhere, "--no-auth") == ("0.0.0.0",)
    assert outcome(*anywhere, "--no-auth", key="") == ("0.0.0.0",)
    assert "no spaces" in outcome(*anywhere, key=" ")
    assert "conflicts" in outcome(*anywhere, "--no-auth", key="k")


def test_loopback_needs_neither(outcome):
    assert outcome() == outcome("--host", "localhost") == ("127.0.0.1",)
    assert outcome("--host", "::1") == ("::1",)


def test_the_image_needs_a_key(outcome):
    entry = re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    assert "needs a key" in outcome(*json.loads(entry)[2:])
