"""Scalars, workspaces and streams, as the libraries are given them. No GPU is needed."""

from types import SimpleNamespace

import numpy as np
import pytest

from fuselt.lt import DataType
from fuselt.lt._arguments import stream_address, workspace_extent
from fuselt.lt._scalars import scalar_bytes


def array_at(address, nbytes):
    return SimpleNamespace(__cuda_array_interface__={"data": (address, False)}, nbytes=nbytes)


def packed(number, scale_type, dtype):
    return np.frombuffer(scalar_bytes(number, scale_type), dtype)[0]


@pytest.mark.parametrize(
    ("number", "scale_type", "dtype"),
    [
        (0.1, DataType.R_32F, np.float32),
        (np.float16(0.5), DataType.R_32F, np.float32),
        (0.1, DataType.R_64F, np.float64),
        (0.1 - 2j, DataType.C_32F, np.complex64),
        (np.complex64(1 + 2j), DataType.C_64F, np.complex128),
        (3, DataType.C_64F, np.complex128),
        (-(2**31), DataType.R_32I, np.int32),
        (1.0, DataType.R_32I, np.int32),
    ],
)
def test_scalars_are_converted_like_numpys(number, scale_type, dtype):
    assert packed(number, scale_type, dtype) == dtype(number)


def test_half_rounds_to_nearest_even():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves[1:] + halves[:-1]) / 2
    numbers = np.concatenate([ties[::7], -np.nextafter(ties[::11], 0), [65519.9, np.inf, -0.0]])
    got = [packed(number, DataType.R_16F, np.uint16) for number in numbers]
    np.testing.assert_array_equal(got, numbers.astype(np.float16).view(np.uint16))
    assert np.isnan(packed(np.nan, DataType.R_16F, np.float16))


@pytest.mark.parametrize(
    ("number", "scale_type", "error", "message"),
    [
        (65520, DataType.R_16F, ValueError, "overflows float16"),
        (1j, DataType.R_32F, ValueError, "pass a real number"),
        (0.5, DataType.R_32I, ValueError, "pass an int32"),
        (2**31, DataType.R_32I, ValueError, "pass an int32"),
        (np.nan, DataType.R_32I, ValueError, "pass an int32"),
        (1, DataType.R_16BF, ValueError, "scale_type is 14"),
        (np.ones(()), DataType.R_32F, TypeError, "pass a Python number"),
    ],
)
def test_scalars_that_do_not_fit_are_refused(number, scale_type, error, message):
    with pytest.raises(error, match=message):
        scalar_bytes(number, scale_type)


@pytest.mark.parametrize(
    ("workspace", "size", "expected"),
    [
        (None, None, (0, 0)),
        (None, 0, (0, 0)),
        (0, 0, (0, 0)),
        (512, 100, (512, 100)),
        (np.uint64(512), 100, (512, 100)),
        (array_at(512, 100), None, (512, 100)),
        (array_at(512, 100), 0, (512, 0)),
    ],
)
def test_workspaces(workspace, size, expected):
    assert workspace_extent(workspace, size) == expected


@pytest.mark.parametrize(
    ("workspace", "size", "message"),
    [
        (512, None, "pass workspace_bytes too"),
        (None, 8, "pass a workspace"),
        (512, -1, "workspace_bytes is -1"),
        (array_at(512, 100), 101, "its 100 bytes"),
        (array_at(528, 100), None, "aligned to 256"),
    ],
)
def test_bad_workspaces(workspace, size, message):
    with pytest.raises(ValueError, match=message):
        workspace_extent(workspace, size)


def test_streams():
    assert stream_address(2) == 2
    assert stream_address(SimpleNamespace(__cuda_stream__=lambda: (0, 4096))) == 4096
    with pytest.raises(TypeError, match="stream is a str"):
        stream_address("default")
