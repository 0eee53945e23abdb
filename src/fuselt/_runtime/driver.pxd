cdef struct LaunchShape:
    unsigned grid[3]
    unsigned block[3]


cdef int current_device() except -1
cdef int launch_kernel(
    void* function, const LaunchShape* shape, void* arguments, size_t stream, bint early
) except -1
cpdef bint is_capturing(size_t stream) except -1
cdef bint any_graph_ended() noexcept
