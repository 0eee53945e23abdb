from libc.stdint cimport int64_t

from fuselt._runtime.launches cimport MAX_OPERANDS


cdef enum:
    MAX_AXES = 64


cdef struct Roles:  # bit i speaks of operand i
    int written, by_rows, broadcast, matrix


cdef struct Operand:
    int64_t address
    int64_t shape[MAX_AXES]
    int64_t strides[MAX_AXES]
    int64_t row_stride
    int ndim, dtype, itemsize
    bint is_folded


cdef struct Call:
    Operand operands[MAX_OPERANDS]
    int present, overlapping, identical  # bit i speaks of operand i
    int64_t rows  # 0 unless the leading axes were folded


cdef int read_operand(Operand* operand, array) except -2
cdef void relate(Call* call, const Roles* roles) noexcept
cdef bytes key_of(const Call* call, int64_t owner, int64_t options, int device, bint exact)
cdef list readings_of(const Call* call, int count, rows)
