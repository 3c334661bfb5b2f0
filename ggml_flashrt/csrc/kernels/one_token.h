// The one-token kernels. Each gives stock's bits; docs/numerics.md lists the orders they keep.
#pragma once

#include "core/device.h"
#include "kernels/operands.h"

namespace flashrt::one_token {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

// 64 activations as q8_1, in the order of a weight block's nibbles. The padding spreads shared memory banks.
struct alignas(16) Q8Block {
    int32_t quants[16];
    float scales[2];
    float padding[2];
};

// A kernel's input row: `quantized` if an earlier kernel made that, else `x`, normed or not.
struct Input {
    const float * x = nullptr;
    int width = 0;
    Norm norm;
    const Q8Block * quantized = nullptr;

    constexpr size_t quantized_bytes() const { return width / kBlockValues * sizeof(Q8Block); }
    constexpr size_t shared_bytes() const {
        return quantized_bytes() + 128 + (norm.weight ? width * sizeof(float) : 0);
    }
};

// A token's experts, as the GLU kernel hands them to the down kernel.
struct Route {
    int32_t ids[kMaxSlots + 1];
    float weights[kMaxSlots + 1];
};

// Each half warp streams a row through a ring of segments. A segment is what one warp of stock's reads at once.
constexpr int kSegmentBlocks = 16;
constexpr int kSegmentBytes = kSegmentBlocks * kBlockBytes;
constexpr int kRingDepth = 4;
constexpr int kRingSlotBytes = kSegmentBytes + 16; // a row need not start on 16 bytes
constexpr size_t kWarpRingBytes = 2 * kRingDepth * kRingSlotBytes;

constexpr size_t stream_shared_bytes(const Input & input, int warps = kWarps) {
    return input.shared_bytes() + sizeof(Route) + warps * kWarpRingBytes;
}

// `constant` in the arguments below says that no earlier kernel writes the weights, so loads may precede the PDL wait.

struct QuantizeArgs {
    Input input;
    float * normed; // optional; may be the input
    Q8Block * quantized;
    bool constant;
};
void quantize(const Queue & queue, const QuantizeArgs & args);

// Up to three matrices times one row, or `slots` experts of one matrix, each times its own row or the same one.
struct MatvecArgs {
    Input input;
    Matrix matrices[3];
    Merge merges[3];
    const int32_t * ids = nullptr;
    int slots = 1;
    int input_stride = 0;
    bool constant = false;
};
void matvec(const Queue & queue, const MatvecArgs & args);

// Norm, router logits, and the normed row quantized for the experts.
struct RouterArgs {
    Input input;
    RouterMatrix matrix;
    int experts;
    float * logits;
    Q8Block * quantized;
    bool constant;

    constexpr int row_bytes() const { return input.width * (matrix.bf16 ? 2 : 4); }
    constexpr size_t shared_bytes() const { return input.shared_bytes() + 2 * row_bytes() + 64; }
};
void route(const Queue & queue, const RouterArgs & args);

// up * silu(gate) for a dense FFN, for routed experts, or for both. `hidden` takes the dense row, then each slot's.
struct GluArgs {
    Input input;
    Matrix dense[2]; // gate, up
    Matrix routed[2];
    Matrix routed_down; // only prefetched
    Gating gating;
    const float * logits = nullptr; // null if the route is given as `ids` and `weights`
    const int32_t * ids = nullptr;
    const float * weights = nullptr;
    Route * route = nullptr;
    float * hidden = nullptr;
    bool constant = false;
};
void glu(const Queue & queue, const GluArgs & args);

// The routed and shared down projections, their weighted sum and the residual.
struct MoeDownArgs {
    static constexpr int kTileRows = 16;

    const float * hidden;
    const Route * route;
    int slots;
    Matrix routed, shared;
    Rescale rescale;
    Merge merge;
    bool constant;

    constexpr int blocks() const { return shared.blocks() + slots * routed.blocks(); }
    constexpr size_t shared_bytes() const { return blocks() * (sizeof(Q8Block) + kTileRows * kBlockBytes) + 2048; }
};
void moe_down(const Queue & queue, const MoeDownArgs & args);

} // namespace flashrt::one_token
