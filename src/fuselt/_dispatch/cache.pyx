# cython: boundscheck=False, wraparound=False
"""The cache of executable plans, and the switch to a fallback plan when one fails."""

from libc.string cimport memcmp

from fuselt._runtime.launches cimport FIRST_SIZE_SLOT

from fuselt._dispatch.checked import SIZE_NAMES
from fuselt._problem.sizes import Dynamic, StaticSizeNeededError
from fuselt._runtime.driver import RelaxedCapture
from fuselt._runtime.program import StepError
from fuselt._tuning.choices import TunedChoices

MAX_PLANS = 4096

# Maps the hash of a key to its plan. The first entry is the next candidate for eviction.
cdef dict plans = {}
cdef list retired = []  # the tokens of destroyed dispatchers whose plans are still cached


cdef CachedPlan recall(const Key* key):
    cdef CachedPlan cached = <CachedPlan>plans.get(key.digest)
    if cached is None or len(cached.key) != key.size:
        return None
    if memcmp(<char*>cached.key, key.words, key.size):
        return None
    cached.is_hot = True
    return cached.latest()


cdef int remember(const Key* key, CachedPlan cached, int64_t owner) except -1:
    cdef CachedPlan oldest
    cached.key, cached.owner = (<char*>key.words)[:key.size], owner
    while retired:
        forget_plans_of(retired.pop())
    # Second-chance eviction: a plan that was used since it was last checked moves to the back.
    while len(plans) >= MAX_PLANS:
        digest = next(iter(plans))
        oldest = plans.pop(digest)
        if oldest.is_hot:
            oldest.is_hot = False
            plans[digest] = oldest
    plans[key.digest] = cached
    return 0


cdef int retire(int64_t owner) except -1:
    """Mark a dispatcher's plans for removal at the next insertion.

    The removal is deferred because the garbage collector may call this function at any time.
    """
    retired.append(owner)
    return 0


cdef int forget_plans_of(int64_t owner) except -1:
    cdef CachedPlan cached
    for digest, cached in plans.copy().items():
        if cached.owner == owner:
            plans.pop(digest, None)
    return 0


def forget_plans():
    """Empty the cache."""
    plans.clear()


def plan_count():
    """Return the number of plans in the cache."""
    return len(plans)


cdef int forget_plans_for(tuning_keys) except -1:
    """Drop the plans with a GEMM in `tuning_keys`, which were made before that GEMM was tuned."""
    cdef CachedPlan cached
    for digest, cached in list(plans.items()):
        if cached.planned is not None and not tuning_keys.isdisjoint(cached.planned.tuned.keys):
            plans.pop(digest, None)
    return 0


cdef dict sizes_in(const Frame* frame):
    return {name: frame.values[<int>FIRST_SIZE_SLOT + <int>i] for i, name in enumerate(SIZE_NAMES)}


cdef tuple coded(tuple shape):
    """Encode an output's shape for `shape_in`. A dynamic size becomes minus its frame index."""
    return tuple([
        -(FIRST_SIZE_SLOT + SIZE_NAMES.index(*size.names)) if isinstance(size, Dynamic) else size
        for size in shape
    ])


cdef tuple shape_in(const Frame* frame, tuple shape):
    return tuple([
        frame.values[-<Py_ssize_t>size] if <Py_ssize_t>size < 0 else size for size in shape
    ])


cdef CachedPlan marker_for(need):
    cdef CachedPlan marker = CachedPlan.__new__(CachedPlan)
    marker.exact = sum([1 << SIZE_NAMES.index(name) for name in need.names])
    return marker


cdef CachedPlan make_plan(attempt, const Frame* frame, bint may_tune):
    call = attempt.call
    tuned = TunedChoices(call.device, call.options, may_tune=may_tune, stream=frame.stream)
    with RelaxedCapture():
        try:
            cached = CachedPlan(attempt.plan_with_fallback(tuned, sizes_in(frame)))
        except StaticSizeNeededError as need:
            cached = marker_for(need)
        finally:
            if tuned.tuned_keys:
                forget_plans_for(tuned.tuned_keys)
    return cached


cdef class CachedPlan:
    """A cache entry: a plan, the `Program` that executes it, and its fallback plans.

    An entry without a program is a *marker*. It records that no single plan can serve the key's
    ranges of sizes, so the caller must look again with the sizes in `exact` as constants.
    """

    def __init__(self, planned):
        call, plan = planned.attempt.call, planned.plan
        operation = call.operation
        self.planned = planned
        others = operation.operands + operation.scalars
        self.program = Program(plan, call.device, SIZE_NAMES, others)
        self.new_results = tuple([
            (operation.operands.index(name), coded(shape), dtype, name in operation.have_rows)
            for name, (shape, dtype) in call.new_results.items()
        ])
        if call.options.nvtx:
            self.nvtx_label = f"fuselt.{operation.name} ({plan.backend})"

    cdef bint is_valid_for(self, const Frame* frame) except -1:
        return self.program is not None and self.program.is_valid_for(frame)

    cdef int load(self) except -1:
        if self.program is None:
            raise StaticSizeNeededError
        with RelaxedCapture():
            self.program.load()
        if not self.is_loaded:  # another thread may have got here first
            self.is_loaded = True
            self.planned.announce()
        return 0

    cdef int run(self, Frame* frame) except -1:
        cdef CachedPlan fallback
        if self.nvtx_label is not None:
            from cupy.cuda import nvtx
            nvtx.RangePush(self.nvtx_label)
        try:
            if not self.is_loaded:
                self.load()
            return self.program.run(frame)
        except StepError as failure:
            fallback = self.after_failure(failure, frame)
        except MemoryError as error:
            fallback = self.after_shortage(error, frame)
        finally:
            if self.nvtx_label is not None:
                nvtx.RangePop()
        return fallback.run(frame)

    cdef CachedPlan after_failure(self, failure, Frame* frame):
        planned = self.planned
        error = planned.error_of(failure, sizes_in(frame))
        backend = planned.plan.steps[failure.index].backend
        attempt = planned.attempt.after_failure(error, backend, frame.stream)
        replacement = make_plan(attempt, frame, False)
        if self.replacement is None:  # another thread may already have replaced the plan
            self.replacement = replacement
        if planned.may_have_lost_input(failure):
            error.add_note("an input may have been overwritten, so the call was not retried")
            raise error from None
        if not self.replacement.is_valid_for(frame):
            raise StaticSizeNeededError
        return self.replacement

    cdef CachedPlan after_shortage(self, error, Frame* frame):
        cdef CachedPlan leaner
        if self.leaner is None:
            attempt = self.planned.attempt.after_shortage(self.planned.plan, error, sizes_in(frame))
            self.leaner = make_plan(attempt, frame, False)
        leaner = self.leaner.latest()
        if leaner.program is None or leaner.program.is_valid_for(frame):
            return leaner
        return leaner.after_shortage(error, frame)

    cdef CachedPlan latest(self):
        cdef CachedPlan cached = self
        while cached.replacement is not None:
            cached = cached.replacement
        return cached
