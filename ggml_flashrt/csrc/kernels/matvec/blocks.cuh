// Chooses the form of a one-token kernel.
#pragma once

#include <algorithm>

#include "kernels/matvec/held.cuh"
#include "kernels/matvec/stream.cuh"

namespace flashrt::one_token {

template <typename Block>
struct BlockType {
    using Type = Block;
};

template <typename Formats, typename... Others, typename Use>
void with_first_block(const Share & share, Use && use) {
    if constexpr (sizeof...(Others) > 0) {
        const auto listed = [](const Part & part) { return Formats::has(part.weights.format); };
        if (!std::all_of(share.parts, share.parts + share.count, listed)) {
            return with_first_block<Others...>(share, use);
        }
    }
    if (share.stages) {
        use(BlockType<StreamedShare<Formats>>());
    } else {
        use(BlockType<HeldShare<Formats>>());
    }
}

// Calls `use` with the type of block for a share. A kernel that knows every format is slow to start, so the usual
// mixes have kernels of their own, and a kernel may name `More`.
template <typename... More, typename Use>
void with_block(const Share & share, Use && use) {
    using namespace formats;
    with_first_block<List<nvfp4>, List<q8_0>, List<q4_k, q6_k>, List<mxfp4>, More..., All>(share, use);
}

} // namespace flashrt::one_token
