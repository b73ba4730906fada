import shutil

import pytest

from offramp.runtime.backends.gpu.workspace import Workspace
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.schema import PADDED
from offramp.runtime.cache import CACHE_VARIABLE
from offramp.runtime.errors import OfframpError
from tests.runtime.backends.gpu import host

HOSTS = [f"host-{lowering}" for lowering in PADDED]
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "tensorrt")]
# For a slow test of what does not depend on the lowering.
on_one_host = pytest.mark.parametrize("backend", [HOSTS[0], *GPUS], indirect=True)


@pytest.fixture(scope="module", params=[*HOSTS, *GPUS])
def backend(request, shared_cache):
    """The name of a backend with padded graphs. The same tests run on all of them."""
    name = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(shared_cache))
        if name in HOSTS:
            patch.setitem(BACKENDS, name, host.backend(name.removeprefix("host-")))
        try:
            BACKENDS[name].environment()
        except OfframpError as error:
            pytest.skip(str(error))
        yield name


@pytest.fixture(scope="session")
def copied(tmp_path_factory):
    return lambda bundle: shutil.copytree(bundle, tmp_path_factory.mktemp("copy") / "bundle")


@pytest.fixture
def binds(monkeypatch):
    """The sizes of each run that is bound, which on a GPU is followed by a capture."""
    found, bind = [], Workspace._bind
    monkeypatch.setattr(Workspace, "_bind", lambda *x: found.append(dict(x[2])) or bind(*x))
    return found


@pytest.fixture
def own_cache():
    """Here the tests share one, so that a plan is built once."""
