import pytest

from fuselt import lt


@pytest.fixture(scope="session")
def handle():
    return lt.Handle()


@pytest.fixture(scope="session")
def blas():
    return lt.BlasHandle()
