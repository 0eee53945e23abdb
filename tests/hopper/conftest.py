import pytest

from support import Backend, gpu


@pytest.fixture
def hopper():
    """The backend, forced for the whole test."""
    gpu.require_hopper("the hopper backend")
    backend = Backend("hopper")
    with backend.forced():
        yield backend
