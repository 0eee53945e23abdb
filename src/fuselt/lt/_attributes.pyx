"""Typed properties over the C API's GetAttribute and SetAttribute calls."""

cimport cython
from libc.stdint cimport uint64_t

import struct

from fuselt._errors import CublasError, suggest
from fuselt.lt._arguments import buffer_address


@cython.auto_pickle(False)
cdef class AttributeOwner:
    """The base of classes with `Attribute` members. Subclasses implement `read` and `write`."""

    def __cinit__(self):
        self.buffers = {}

    cdef int read(self, int attribute, void* value, size_t size) except -1:
        raise NotImplementedError

    cdef int write(self, int attribute, const void* value, size_t size) except -1:
        raise AttributeError(f"{type(self).__name__} is immutable")

    cdef int update(self, dict attributes) except -1:
        for name, value in attributes.items():
            if not isinstance(getattr(type(self), name, None), Attribute):
                remedy = suggest(name, attribute_names(self))
                raise TypeError(f"{type(self).__name__} has no attribute {name!r}: {remedy}")
            setattr(self, name, value)
        return 0

    cdef int validate(self, dict attributes) except -1:
        for name, value in attributes.items():
            getattr(type(self), name).pack(value)
        return 0

    def __repr__(self):
        values = {name: getattr(self, name) for name in attribute_names(self)}
        shown = [
            f"{name}={getattr(value, 'name', value)}"
            for name, value in values.items()
            if value is not None
            and (hasattr(value, "name") or value not in (0, -1))  # 0 and -1 mean "not set"
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


cdef list attribute_names(AttributeOwner owner):
    members = [member for base in type(owner).__mro__ for member in vars(base).items()]
    return [name for name, member in members if isinstance(member, Attribute)]


class Attribute:
    """One attribute of a descriptor, as a property.

    Parameters
    ----------
    number : int
        The attribute's enumerator in the C API.
    code : str
        The C type, as a `struct` format. cuBLASLt rejects a value of another size. "P" is a device
        pointer, which is set from an array or an address and read as an address.
    kind : type, optional
        The Python type that reads return. A value that an enumeration lacks is read as a plain int.
    """

    def __init__(self, number, code, kind=None):
        self.number = number
        self.format = struct.Struct(code)
        self.kind = kind

    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, AttributeOwner owner, owner_type=None):
        if owner is None:
            return self
        cdef uint64_t raw = 0
        cdef size_t size = self.format.size
        owner.read(self.number, &raw, size)
        value = self.format.unpack((<char*>&raw)[:size])[0]
        try:
            return value if self.kind is None else self.kind(value)
        except ValueError:
            return value

    def __set__(self, AttributeOwner owner not None, value):
        is_pointer = self.format.format == "P"
        cdef bytes raw = self.pack(buffer_address(value, self.name) if is_pointer else value)
        try:
            owner.write(self.number, <const char*>raw, len(raw))
        except CublasError as error:
            raise CublasError(f"{error} for {self.name}={value!r}", error.status) from None
        if is_pointer:
            owner.buffers[self.name] = value

    def pack(self, value):
        """Return `value` as this attribute's C type."""
        try:
            return self.format.pack(value)
        except (struct.error, OverflowError) as error:
            if hasattr(value, "__index__"):
                raise ValueError(f"{self.name} is {value!r}, out of range: {error}") from None
            wanted = "a number" if self.format.format == "f" else "an integer"
            if self.kind is not None and self.kind is not bool:
                wanted = f"a member of {self.kind.__name__}, or an integer"
            raise TypeError(f"{self.name} is {value!r}: pass {wanted}") from None
