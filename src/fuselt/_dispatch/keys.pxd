from libc.stdint cimport int64_t, uint64_t

from fuselt._dispatch.arrays cimport MAX_AXES, Operand
from fuselt._runtime.launches cimport MAX_OPERANDS


cdef struct Roles:  # bit i speaks of operand i
    int written, by_rows, broadcast, matrix


cdef struct Call:
    int present, overlapping, identical  # bit i speaks of operand i
    int64_t rows  # 0 unless the leading axes were folded
    Operand operands[MAX_OPERANDS]


cdef struct Key:
    uint64_t digest
    Py_ssize_t size  # of the words, in bytes
    int64_t words[4 + MAX_OPERANDS * (1 + 2 * MAX_AXES)]


cdef void relate(Call* call, const Roles* roles) noexcept
cdef void make_key(
    Key* key, const Call* call, int64_t owner, int64_t options, int device, bint exact
) noexcept
cdef list readings_of(const Call* call, int count, rows)
