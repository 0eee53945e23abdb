# cython: boundscheck=False, wraparound=False, cdivision=True
"""What a call's operands have to do with each other, and the key under which its plan is kept."""

from libc.stdlib cimport llabs

from fuselt._dispatch.requests import Reading
from fuselt._planning import sizes

cdef extern from *:
    int __builtin_clzll(unsigned long long) nogil

cdef int64_t EXACT_ROWS = sizes.EXACT_ROWS
cdef int64_t BUCKETS_PER_OCTAVE = sizes.BUCKETS_PER_OCTAVE


cdef inline bint find_bounds(const Operand* operand, int64_t* low, int64_t* high) noexcept:
    cdef int64_t reach
    cdef int axis
    low[0] = operand.address
    high[0] = operand.address + operand.itemsize
    for axis in range(operand.ndim):
        if operand.axes[axis].size == 0:
            return False
        reach = (operand.axes[axis].size - 1) * operand.axes[axis].stride
        (low if reach < 0 else high)[0] += reach
    return True


cdef bint are_identical(const Operand* first, const Operand* second) noexcept:
    cdef int axis
    if first.address != second.address or first.dtype != second.dtype or first.ndim != second.ndim:
        return False
    for axis in range(first.ndim):
        if first.axes[axis].size != second.axes[axis].size:
            return False
        if first.axes[axis].stride != second.axes[axis].stride:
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
                if are_identical(&call.operands[output], &call.operands[other]):
                    call.identical |= 1 << other


cdef bint fold(Operand* operand, const Operand* first) noexcept:
    """Find the one stride of the leading axes, if they are the first operand's and outermost."""
    cdef int axis, last = operand.ndim - 1
    cdef int64_t rows = 1, row_bytes
    if operand.ndim != first.ndim:
        return False
    operand.row_stride = 0
    for axis in range(last - 1, -1, -1):
        if operand.axes[axis].size != first.axes[axis].size:
            return False
        if rows == 1:
            operand.row_stride = operand.axes[axis].stride
        elif first.axes[axis].size != 1 and operand.axes[axis].stride != rows * operand.row_stride:
            return False
        rows *= operand.axes[axis].size
    row_bytes = operand.itemsize + (operand.axes[last].size - 1) * llabs(operand.axes[last].stride)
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
        rows *= first.axes[axis].size
    for slot in range(MAX_OPERANDS):
        if rows > 0 and folded >> slot & 1:
            call.operands[slot].is_folded = True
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


cdef void make_key(
    Key* key, const Call* call, int64_t owner, int64_t options, int device, bint exact
) noexcept:
    """Write all that a plan depends on. Unless `exact`, the rows count only by their bucket."""
    cdef int64_t* words = key.words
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
            words[count], words[count + 1] = operand.axes[axis].size, operand.axes[axis].stride
            count += 2
    key.size, key.digest = count * sizeof(int64_t), 0
    for slot in range(count):
        key.digest = (key.digest ^ key.digest >> 32 ^ <uint64_t>words[slot]) * 0x9E3779B97F4A7C15ULL


cdef list readings_of(const Call* call, int count, rows):
    """Return what the key says of each operand, with `rows` for the folded axes."""
    cdef const Operand* operand
    cdef int slot, axis
    readings = [None] * count
    for slot in range(count):
        if not call.present >> slot & 1:
            continue
        operand = &call.operands[slot]
        shape = [operand.axes[axis].size for axis in range(operand.ndim)]
        strides = [operand.axes[axis].stride for axis in range(operand.ndim)]
        if operand.is_folded:
            shape, strides = [rows, shape.pop()], [operand.row_stride, strides.pop()]
        readings[slot] = Reading(
            tuple(shape), tuple(strides), alignment_of(operand),
            bool(call.overlapping >> slot & 1), bool(call.identical >> slot & 1),
        )
    return readings
