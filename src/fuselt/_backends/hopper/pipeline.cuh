// Synchronisation within a cluster. The mbarriers between the producer and the consumers are in
// ring.cuh.

#include "layout.cuh"
#include "ring.cuh"

__forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
