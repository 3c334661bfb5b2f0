// How a matmul's block finds its group.
#pragma once

#include "kernels/moe/groups.h"
#include "kernels/ptx/instructions.cuh"

namespace flashrt::batched {

// The groups are loaded past L1, which is only refreshed by the PDL wait.
__device__ __forceinline__ Groups::Head load_head(const Groups & groups, int index) {
    return bit_cast<Groups::Head>(__ldcg(reinterpret_cast<const int2 *>(groups.heads) + index));
}

// Returns whether the group exists.
template <int kSize>
__device__ __forceinline__ bool find_head(const Groups & groups, int index, Groups::Head & head) {
    const int count = __ldcg(groups.counts + groups.experts);
    head = load_head(groups, index);
    return groups.head_for_each() ? head.first % kSize == 0 : index < count;
}

} // namespace flashrt::batched
