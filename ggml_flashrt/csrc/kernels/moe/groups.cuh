// How a matmul's block finds its group.
#pragma once

#include "kernels/moe/groups.h"
#include "kernels/ptx/instructions.cuh"

namespace flashrt::batched {

// Returns whether the group exists. These loads pass L1, which is only refreshed by the PDL wait.
template <int kSize>
__device__ __forceinline__ bool find_head(const Groups & groups, int index, Groups::Head & head) {
    const int count = __ldcg(groups.counts + groups.experts);
    head = bit_cast<Groups::Head>(__ldcg(reinterpret_cast<const int2 *>(groups.heads) + index));
    return groups.head_for_each() ? head.first % kSize == 0 : index < count;
}

} // namespace flashrt::batched
