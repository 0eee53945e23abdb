import pytest

from support import Backend, gpu
from support.planning_gpu import follow  # noqa: F401


@pytest.fixture
def hopper():
    """The backend, forced for the whole test."""
    gpu.require_hopper("the hopper backend")
    backend = Backend("hopper")
    with backend.forced():
        yield backend
