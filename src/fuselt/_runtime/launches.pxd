from libc.stdint cimport int64_t


cdef enum:  # the values of _planning.sizes.Slot
    MAX_OPERANDS = 8
    ZERO = 8
    SCRATCH = 9
    WORKSPACE = 10
    FIRST_SCALAR = 11
    SLOTS = 16


cdef struct Scalars:
    double alpha_real, alpha_imag, beta_real, beta_imag, slope


cdef struct Frame:
    int64_t slots[SLOTS]
    int64_t rows
    size_t stream


cdef class Launch:
    cdef int load(self) except -1
    cdef bint serves(self, int64_t rows) except -1
    cdef int run(self, const Frame* frame) except -1
