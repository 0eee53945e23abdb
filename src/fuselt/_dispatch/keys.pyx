# cython: boundscheck=False, wraparound=False, cdivision=True
"""Reading a call's arrays, and the key under which its plan is kept."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdlib cimport llabs

from fuselt._dispatch.requests import Reading
from fuselt._planning import sizes

cdef extern from *:
    int __builtin_clzll(unsigned long long) nogil

cdef int64_t EXACT_ROWS = sizes.EXACT_ROWS
cdef int64_t BUCKETS_PER_OCTAVE = sizes.BUCKETS_PER_OCTAVE

cdef enum:
    NO_DEVICE = -1
    KNOWN_TYPES = 4

# Reading a dtype's number and size costs more than recognising the object.
cdef list known_dtypes = [None] * KNOWN_TYPES
cdef int known_numbers[KNOWN_TYPES]
cdef int known_sizes[KNOWN_TYPES]
cdef int next_known = 0


cdef inline int read_dtype(Operand* operand, dtype) except -1:
    global next_known
    cdef int i
    for i in range(KNOWN_TYPES):
        if dtype is known_dtypes[i]:
            operand.dtype, operand.itemsize = known_numbers[i], known_sizes[i]
            return 0
    operand.dtype, operand.itemsize = 2 * dtype.num + dtype.isnative, dtype.itemsize
    i = next_known = (next_known + 1) % KNOWN_TYPES
    known_numbers[i], known_sizes[i], known_dtypes[i] = operand.dtype, operand.itemsize, dtype
    return 0


cdef int read_operand(Operand* operand, array) except -2:
    """Describe a CuPy array, and return its device, or NO_DEVICE if it has no memory."""
    cdef tuple shape = array.shape, strides = array.strides
    cdef int axis
    operand.ndim = len(shape)
    if operand.ndim > MAX_AXES:
        raise ValueError(f"an operand has {operand.ndim} axes; merge some with reshape")
    for axis in range(operand.ndim):
        operand.shape[axis] = shape[axis]
        operand.strides[axis] = 0 if operand.shape[axis] == 1 else strides[axis]
    read_dtype(operand, array.dtype)
    data = array.data
    operand.address = data.ptr
    operand.is_folded = False
    return data.device_id if operand.address else NO_DEVICE


cdef inline bint find_bounds(const Operand* operand, int64_t* low, int64_t* high) noexcept:
    cdef int64_t reach
    cdef int axis
    low[0] = operand.address
    high[0] = operand.address + operand.itemsize
    for axis in range(operand.ndim):
        if operand.shape[axis] == 0:
            return False
        reach = (operand.shape[axis] - 1) * operand.strides[axis]
        (low if reach < 0 else high)[0] += reach
    return True


cdef bint are_identical(const Operand* first, const Operand* second) noexcept:
    cdef int axis
    if first.address != second.address or first.dtype != second.dtype or first.ndim != second.ndim:
        return False
    for axis in range(first.ndim):
        if first.shape[axis] != second.shape[axis] or first.strides[axis] != second.strides[axis]:
            return False
    return True


cdef void find_overlaps(Call* call, int written) noexcept:
    cdef int64_t low, high, other_low, other_high
    cdef int output, other
    call.overlapping = call.identical = 0
    for output in range(MAX_OPERANDS):
        if not (call.present & written) >> output & 1:
            continue
        if not find_bounds(&call.operands[output], &low, &high):
            continue
        for other in range(MAX_OPERANDS):
            if not (call.present & ~written) >> other & 1:
                continue
            if not find_bounds(&call.operands[other], &other_low, &other_high):
                continue
            if low < other_high and other_low < high:
                call.overlapping |= 1 << other
                call.identical |= are_identical(&call.operands[output], &call.operands[other]) << other


cdef bint fold(Operand* operand, const Operand* first) noexcept:
    """Find the one stride of the leading axes, if they are the first operand's and outermost."""
    cdef int axis, last = operand.ndim - 1
    cdef int64_t rows = 1, row_bytes
    if operand.ndim != first.ndim:
        return False
    operand.row_stride = 0
    for axis in range(last - 1, -1, -1):
        if operand.shape[axis] != first.shape[axis]:
            return False
        if rows == 1:
            operand.row_stride = operand.strides[axis]
        elif operand.shape[axis] != 1 and operand.strides[axis] != rows * operand.row_stride:
            return False
        rows *= operand.shape[axis]
    row_bytes = (operand.shape[last] - 1) * llabs(operand.strides[last]) + operand.itemsize
    return operand.row_stride == 0 or llabs(operand.row_stride) >= row_bytes


cdef int64_t fold_rows(Call* call, const Roles* roles) noexcept:
    """Return the number of rows if all that should can be taken as matrices, else 0."""
    cdef const Operand* first = &call.operands[0]
    cdef Operand* operand
    cdef int64_t rows = 1
    cdef int slot, axis, folded = 0
    if first.ndim < 2 or not roles.by_rows:
        return 0
    for slot in range(MAX_OPERANDS):
        operand = &call.operands[slot]
        if not call.present >> slot & 1:
            continue
        if roles.matrix >> slot & 1 and operand.ndim != 2:
            return 0
        if roles.by_rows >> slot & 1 and not (roles.broadcast >> slot & 1 and operand.ndim < 2):
            if not fold(operand, first):
                return 0
            folded |= 1 << slot
    for axis in range(first.ndim - 1):
        rows *= first.shape[axis]
    for slot in range(MAX_OPERANDS):
        call.operands[slot].is_folded = rows > 0 and folded >> slot & 1
    return rows


cdef void relate(Call* call, const Roles* roles) noexcept:
    """Work out what the operands that were read have to do with each other."""
    find_overlaps(call, roles.written)
    call.rows = fold_rows(call, roles)


cdef inline int64_t bucket_top(int64_t rows) noexcept:
    """The same as `sizes.bucket_top`."""
    if rows <= EXACT_ROWS:
        return rows
    cdef int64_t octave = <int64_t>1 << (63 - __builtin_clzll(rows - 1))
    cdef int64_t width = max(EXACT_ROWS, octave // BUCKETS_PER_OCTAVE)
    return (rows + width - 1) & -width


cdef inline int64_t alignment_of(const Operand* operand) noexcept:
    cdef int64_t address = operand.address | 16
    return address & -address


cdef bytes key_of(const Call* call, int64_t owner, int64_t options, int device, bint exact):
    """Return all that a plan depends on. Unless `exact`, the rows count only by their bucket."""
    cdef int64_t words[4 + MAX_OPERANDS * (1 + 2 * MAX_AXES)]
    cdef const Operand* operand
    cdef int slot, axis, count = 4
    words[0] = owner << 16 | device << 1 | exact
    words[1] = options
    words[2] = call.present | call.overlapping << 8 | call.identical << 16
    words[3] = call.rows if exact else bucket_top(call.rows)
    for slot in range(MAX_OPERANDS):
        if not call.present >> slot & 1:
            continue
        operand = &call.operands[slot]
        words[count] = <int64_t>operand.dtype << 16 | alignment_of(operand) << 8
        if operand.is_folded:
            words[count] |= 0xFF
            words[count + 1] = operand.row_stride
            count += 2
        else:
            words[count] |= operand.ndim
            count += 1
        for axis in range(operand.ndim - 1 if operand.is_folded else 0, operand.ndim):
            words[count], words[count + 1] = operand.shape[axis], operand.strides[axis]
            count += 2
    return PyBytes_FromStringAndSize(<char*>words, count * sizeof(int64_t))


cdef list readings_of(const Call* call, int count, rows):
    """Return what the key says of each operand, with `rows` for the folded axes."""
    cdef const Operand* operand
    cdef int slot, axis
    readings = [None] * count
    for slot in range(count):
        if not call.present >> slot & 1:
            continue
        operand = &call.operands[slot]
        shape = [operand.shape[axis] for axis in range(operand.ndim)]
        strides = [operand.strides[axis] for axis in range(operand.ndim)]
        if operand.is_folded:
            shape, strides = [rows, shape.pop()], [operand.row_stride, strides.pop()]
        readings[slot] = Reading(
            tuple(shape), tuple(strides), alignment_of(operand),
            bool(call.overlapping >> slot & 1), bool(call.identical >> slot & 1),
        )
    return readings
