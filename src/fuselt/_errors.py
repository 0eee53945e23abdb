"""The exceptions and the warning that fuselt raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class FuseltError(Exception):
    """The base of every error that is not a plain `ValueError` or `TypeError`."""


class CublasError(FuseltError):
    """A cuBLAS or cuBLASLt call failed; `status` is the `cublasStatus_t` that it returned."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)  # both in `args`, so that it pickles
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class UnsupportedError(FuseltError):
    """This GPU, library or forced backend cannot do the job."""


class LibraryNotFoundError(FuseltError):
    """A GPU, its driver or a CUDA library is missing, or is of the wrong version."""


class FallbackWarning(RuntimeWarning):
    """The preferred plan could not run, and a slower one with the same meaning did."""


def suggest(name: object, known: Iterable[str]) -> str:
    """Return the remedy for a name that is not among `known`: the nearest one, then all."""
    names = list(known)
    nearest = get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Choose from {', '.join(map(repr, names))}"
