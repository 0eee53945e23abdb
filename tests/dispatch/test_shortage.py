"""What is asked of the library when the driver reports a full GPU. The shortage is injected."""

from unittest import mock

import pytest

from fuselt import lt
from fuselt._backends.cublas.runtime.library import Library
from support.planning import HOPPER

cupy = pytest.importorskip("cupy")


class HandleAskedForError(Exception):
    pass


@pytest.mark.parametrize(
    ("version", "free_after_release", "expected"),
    [
        ((12, 9, 3), 30 << 20, cupy.cuda.memory.OutOfMemoryError),
        ((12, 9, 3), 100 << 20, HandleAskedForError),
        ((13, 1, 0), 30 << 20, HandleAskedForError),
    ],
)
def test_cublas_12_is_asked_for_a_handle_only_when_it_fits(
    monkeypatch, version, free_after_release, expected
):
    pool = mock.Mock(**{"total_bytes.return_value": 0})

    def memory_info():
        return free_after_release if pool.free_all_blocks.called else 0, 80 << 30

    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    monkeypatch.setattr(cupy.cuda, "get_allocator", lambda: None)
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", memory_info)
    monkeypatch.setattr(lt, "Handle", mock.Mock(side_effect=HandleAskedForError))
    with pytest.raises(expected):
        Library(HOPPER._replace(cublas_version=version))
