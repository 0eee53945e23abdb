"""Descriptors, round-tripped through the real library. No GPU is needed."""

import copy
import enum
import gc
import pickle
import weakref

import numpy as np
import pytest

from fuselt import lt
from fuselt.lt._attributes import Attribute

FACTORIES = {
    lt.MatmulDescriptor: lambda **attributes: lt.MatmulDescriptor(
        **{"compute_type": 68, "scale_type": 0} | attributes
    ),
    lt.MatrixLayout: lambda **attributes: lt.MatrixLayout(
        **{"type": 0, "rows": 2, "cols": 3, "ld": 4} | attributes
    ),
    lt.MatmulPreference: lt.MatmulPreference,
}
if lt.version() >= (13, 1):
    FACTORIES[lt.EmulationDescriptor] = lt.EmulationDescriptor
# By C type. The wide ones do not fit 32 bits.
SAMPLES = {"b": 1, "i": 16, "I": 16, "f": 1.5, "q": 1 << 40, "Q": 1 << 40, "P": 1 << 46}


def attributes_of(owner):
    """Return the attributes that hold numbers. test_emulation.py has the one that does not."""
    return {name: member for name, member in vars(owner).items() if type(member) is Attribute}


def values_for(attribute):
    if isinstance(attribute.kind, enum.EnumType):
        return list(attribute.kind.__members__.values())
    return [SAMPLES[attribute.format.format]]


class DeviceArray:
    """Stands for another framework's array."""

    def __init__(self, address):
        self.__cuda_array_interface__ = {"data": (address, False)}


@pytest.mark.parametrize(
    ("owner", "name"), [(owner, name) for owner in FACTORIES for name in attributes_of(owner)]
)
def test_round_trip(owner, name):
    attributes = attributes_of(owner)
    for value in values_for(attributes[name]):
        assert getattr(FACTORIES[owner](**{name: value}), name) == value
        instance = FACTORIES[owner]()
        others = {other: getattr(instance, other) for other in attributes if other != name}
        setattr(instance, name, value)
        assert getattr(instance, name) == value
        assert {other: getattr(instance, other) for other in others} == others


def test_defaults_are_the_librarys():
    descriptor = lt.MatmulDescriptor(lt.ComputeType.COMPUTE_64F, lt.DataType.C_64F)
    assert descriptor.compute_type is lt.ComputeType.COMPUTE_64F
    assert descriptor.scale_type is lt.DataType.C_64F
    assert descriptor.epilogue is lt.Epilogue.DEFAULT
    assert descriptor.fast_accum is False
    assert descriptor.bias_data_type == -1
    layout = lt.MatrixLayout(lt.DataType.R_16F, 2, 3, 4)
    assert (layout.rows, layout.cols, layout.ld, layout.batch_count) == (2, 3, 4, 1)
    assert layout.order is lt.Order.COL
    preference = lt.MatmulPreference()
    assert (preference.max_workspace_bytes, preference.min_alignment_d_bytes) == (0, 256)
    assert preference.reduction_scheme_mask is lt.ReductionScheme.MASK


def test_integers_are_accepted_and_read_as_enumerators():
    descriptor = lt.MatmulDescriptor(np.int64(68), 0, epilogue=6, transa=np.int32(1))
    assert descriptor.epilogue is lt.Epilogue.RELU_BIAS
    assert descriptor.transa is lt.Operation.T
    mask = lt.MatmulPreference(reduction_scheme_mask=3).reduction_scheme_mask
    assert mask == lt.ReductionScheme.INPLACE | lt.ReductionScheme.COMPUTE_TYPE


def test_a_pointer_keeps_its_array_alive_until_replaced():
    array = DeviceArray(4096)
    alive = weakref.ref(array)
    descriptor = FACTORIES[lt.MatmulDescriptor](bias_pointer=array)
    del array
    gc.collect()
    assert alive() is not None
    assert descriptor.bias_pointer == 4096
    descriptor.bias_pointer = None
    assert alive() is None
    assert descriptor.bias_pointer == 0


@pytest.mark.parametrize(
    ("owner", "attributes", "error", "message"),
    [
        (lt.MatmulDescriptor, {"epilog": 2}, TypeError, "did you mean 'epilogue'"),
        (lt.MatmulDescriptor, {"epilogue": "relu"}, TypeError, "member of Epilogue"),
        (lt.MatmulDescriptor, {"compute_type": None}, TypeError, "compute_type is None"),
        (lt.MatmulDescriptor, {"bias_pointer": np.ones(4)}, TypeError, "not in GPU memory"),
        (lt.MatmulDescriptor, {"bias_pointer": -8}, ValueError, "bias_pointer is -8"),
        (lt.MatrixLayout, {"rows": -1}, ValueError, "rows is -1"),
        (lt.MatrixLayout, {"ld": 2.5}, TypeError, "ld is 2.5"),
        (lt.MatrixLayout, {"batch_count": 1 << 31}, ValueError, "batch_count is 2147483648"),
        (lt.MatmulPreference, {"max_workspace_bytes": -1}, ValueError, "max_workspace_bytes"),
    ],
)
def test_bad_attributes_are_named(owner, attributes, error, message):
    with pytest.raises(error, match=message):
        FACTORIES[owner](**attributes)


@pytest.mark.parametrize("owner", FACTORIES)
def test_a_misspelt_property_is_refused_and_ownership_is_not_shared(owner):
    instance = FACTORIES[owner]()
    with pytest.raises(AttributeError):
        instance.misspelt = 1
    with pytest.raises(TypeError):
        copy.copy(instance)


def test_repr_shows_what_is_set():
    text = repr(FACTORIES[lt.MatmulDescriptor](epilogue=lt.Epilogue.GELU, sm_count_target=100))
    assert text.startswith("MatmulDescriptor(compute_type=COMPUTE_32F, scale_type=R_32F")
    assert "epilogue=GELU" in text
    assert "sm_count_target=100" in text
    assert "bias_pointer" not in text


def test_an_algorithm_is_a_value():
    data = bytes(range(64))
    algorithm = lt.Algorithm.from_bytes(bytearray(data))
    assert algorithm.to_bytes() == data
    assert (algorithm.workspace_bytes, algorithm.waves) == (0, 0)
    assert {algorithm, pickle.loads(pickle.dumps(algorithm))} == {lt.Algorithm.from_bytes(data)}
    assert algorithm != lt.Algorithm.from_bytes(bytes(64))
    assert algorithm != data
    with pytest.raises(AttributeError, match="immutable"):
        algorithm.split_k = 2


def test_the_library_reads_every_attribute_of_an_algorithm():
    algorithm = lt.Algorithm.from_bytes(bytes(range(64)))
    values = [getattr(algorithm, name) for name in attributes_of(lt.Algorithm)]
    assert len(set(values)) == len(values) == 9
    assert f"id={algorithm.id}, " in repr(algorithm)


def test_an_algorithm_cannot_be_made_of_just_anything():
    with pytest.raises(ValueError, match="data has 63 bytes"):
        lt.Algorithm.from_bytes(bytes(63))
    with pytest.raises(TypeError):
        lt.Algorithm.from_bytes(64)
    with pytest.raises(TypeError, match="heuristics"):
        lt.Algorithm()
