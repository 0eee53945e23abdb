from libc.stdint cimport int64_t

from fuselt._dispatch.keys cimport Key
from fuselt._runtime.launches cimport Frame
from fuselt._runtime.program cimport Program


cdef class CachedPlan:
    cdef object planned
    cdef str nvtx_label
    cdef bytes key
    cdef int64_t owner  # the `token` of the dispatcher that made this plan
    cdef Program program
    cdef tuple new_results
    cdef bint is_loaded, is_hot
    # For an entry without a program, a bit mask of the size variables that must be constants.
    cdef int exact
    cdef CachedPlan replacement  # the plan that permanently replaces this one after a step fails
    cdef CachedPlan leaner  # the plan to run when this one's scratch cannot be allocated

    cdef bint is_valid_for(self, const Frame* frame) except -1
    cdef int load(self) except -1
    cdef int run(self, Frame* frame) except -1
    cdef CachedPlan after_failure(self, failure, Frame* frame)
    cdef CachedPlan after_shortage(self, error, Frame* frame)
    cdef CachedPlan latest(self)


cdef CachedPlan marker_for(need)
cdef CachedPlan make_plan(attempt, const Frame* frame, bint may_tune)
cdef tuple shape_in(const Frame* frame, tuple shape)
cdef dict sizes_in(const Frame* frame)
cdef CachedPlan recall(const Key* key)
cdef int remember(const Key* key, CachedPlan cached, int64_t owner) except -1
cdef int retire(int64_t owner) except -1
