// Which tiles of cells a run of queries can see.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/ptx/instructions.cuh"

namespace flashrt::attention {

constexpr int kTileIsBiased = 1, kTileIsVisible = 2; // its mask is not all zero; not all minus infinity

// The block's warps share out the tiles. The caller synchronizes them.
__device__ __forceinline__ void classify_tiles(const TiledArgs & args, int sequence, int first_query, int queries,
                                               uint8_t * states) {
    const uint16_t * mask = args.mask + sequence * args.mask_stride + first_query * args.mask_query_stride;
    const int lane = threadIdx.x % 32;
    queries = min(queries, args.queries - first_query);
#pragma unroll 4
    for (int tile = warp_index(); tile < args.tiles(); tile += blockDim.x / 32) {
        uint32_t biased = 0, visible = 0;
#pragma unroll 4
        for (int query = lane / 8; query < queries; query += 4) {
            const uint16_t * row = mask + query * args.mask_query_stride + tile * TiledArgs::kTileCells;
            const uint4 bits = __ldcg(reinterpret_cast<const uint4 *>(row) + lane % 8);
            constexpr uint32_t kHidden = 0xfc00fc00;
            biased |= bits.x | bits.y | bits.z | bits.w;
            visible |= (bits.x ^ kHidden) | (bits.y ^ kHidden) | (bits.z ^ kHidden) | (bits.w ^ kHidden);
        }
        const uint32_t state =
            __reduce_or_sync(kAllLanes, (biased ? kTileIsBiased : 0) | (visible ? kTileIsVisible : 0));
        if (lane == 0) {
            states[tile] = state;
        }
    }
}

} // namespace flashrt::attention
