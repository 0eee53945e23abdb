"""The one list of backends.

A product goes to the first that offers to do it, and to a later one if that fails. So they run
from the most special to the most general, and the last takes any problem, with no scratch.
"""

from fuselt._backends import cublas, direct, hopper, reference, skinny
from fuselt._plan.builder import Backend

BACKENDS: list[Backend] = [
    skinny.Skinny(),
    direct.Direct(),
    hopper.Hopper(),
    cublas.CublasLt(),
    cublas.PlainGemm(),
    reference.Reference(),
]


def forcible_names() -> list[str]:
    """Return what the option `backend` takes besides "auto"."""
    return [backend.name for backend in BACKENDS if backend.can_be_forced]
