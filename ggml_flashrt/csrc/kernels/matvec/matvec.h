// The one-token kernels. Each gives stock's bits; docs/numerics.md lists the orders they keep.
#pragma once

#include <algorithm>

#include "core/device.h"
#include "plan/operands.h"

namespace flashrt::one_token {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kRowLanes = 4; // lanes that finish one row's sum
constexpr int kMostTileRows = kThreads / kRowLanes;

// Shared memory: barriers and the like, the input, then for each weight block its bytes and its two totals.
constexpr int kHeaderBytes = 384;
constexpr int kHeldBlockBytes = kBlockBytes + 2 * sizeof(float);

// Tiles start on 16 bytes if they have a multiple of this many rows.
constexpr int row_step(int width) {
    return width % (4 * kBlockValues) ? 4 : 1;
}

// An SM left empty would take two blocks of the next kernel, and hold that one up. So idle blocks fill the GPU.
inline int on_every_sm(const Queue & queue, int blocks) {
    return std::max(blocks, queue.device.sm_count);
}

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
    struct alignas(16) Slot {
        int32_t expert;
        float weight, down_scale;
    };
    Slot slots[kMaxSlots];
};

// `constant` in the arguments below says that no earlier kernel writes the weights, so loads may precede the PDL wait.

struct QuantizeArgs {
    Input input;
    float * normed; // optional; may be the input
    Q8Block * quantized;
    bool constant;
};
void quantize(const Queue & queue, const QuantizeArgs & args);

// Up to three matrices times one row, or `slots` experts of one matrix, each times its own row or the same one.
// If `gated`, the first two are gate and up, and their SwiGLU goes to the first merge's `out`.
struct MatvecArgs {
    Input input;
    Matrix matrices[3];
    Merge merges[3];
    const int32_t * ids = nullptr;
    int slots = 1;
    int input_stride = 0;
    bool constant = false;
    bool gated = false;
};
void matvec(const Queue & queue, const MatvecArgs & args);

// The most rows of each of `sides` matrices in a tile of matvec's. Zero if none fit.
inline int most_tile_rows(const Device & device, const Input & input, int sides, int stages) {
    // Half of a Hopper SM, less the input, so that the next kernel finds room beside this one.
    const int64_t liked = (stages == 1 ? 80 : 88) << 10;
    const int64_t room = int64_t(device.shared_bytes) - kHeaderBytes - int64_t(input.shared_bytes());
    const int step = row_step(input.width);
    const int64_t step_bytes = int64_t(step) * sides * stages * (input.width / kBlockValues) * kHeldBlockBytes;
    const int64_t steps = std::min(std::max(liked, step_bytes), room) / step_bytes;
    return std::clamp<int64_t>(steps * step, 0, kMostTileRows / sides);
}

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

// up * silu(gate) for the shared expert, if there is one, and the routed ones. `hidden` takes their rows in that order.
struct MoeGluArgs {
    Input input;      // not normed
    Matrix shared[2]; // gate, up
    Matrix routed[2];
    const float * down_scales = nullptr; // optional; they go into the route
    Gating gating;
    const float * logits = nullptr; // null if the route is given as `ids` and `weights`
    const int32_t * ids = nullptr;
    const float * weights = nullptr;
    Route * route = nullptr;
    float * hidden = nullptr;
    bool constant = false;
};
void moe_glu(const Queue & queue, const MoeGluArgs & args);

// One block for each SM, or more if a block could not hold its rows.
struct MoeGluShape {
    int blocks = 0, shared_rows = 0, routed_rows = 0;
    size_t shared_bytes = 0;
    bool fits = false;

    MoeGluShape(const Device & device, int width, int shared_width, int routed_width, int slots) {
        for (int most = device.sm_count; !fits && most < device.sm_count + std::max(shared_width, routed_width);
             most += device.sm_count) {
            shared_rows = round_up(ceil_div(shared_width, most), row_step(width));
            routed_rows = round_up(ceil_div(routed_width, most), row_step(width));
            blocks =
                std::max(ceil_div(routed_width, routed_rows), shared_rows ? ceil_div(shared_width, shared_rows) : 0);
            const int rows = 2 * (shared_rows + slots * routed_rows);
            shared_bytes = kHeaderBytes + Input{nullptr, width}.shared_bytes() +
                           size_t(rows) * (width / kBlockValues) * kHeldBlockBytes;
            fits = rows <= kMostTileRows && shared_bytes <= device.shared_bytes;
        }
    }
};

// The routed and shared down projections, their weighted sum and the residual.
struct MoeDownArgs {
    const float * hidden;
    const Route * route;
    int slots;
    Matrix routed, shared;
    Rescale rescale;
    Merge merge;
    bool constant;

    constexpr int parts() const { return slots + (shared.data != nullptr); }
    constexpr int blocks() const { return shared.blocks() + slots * routed.blocks(); }
    constexpr size_t shared_bytes() const {
        return kHeaderBytes + blocks() * (sizeof(Q8Block) + kWarps * kHeldBlockBytes);
    }
};
void moe_down(const Queue & queue, const MoeDownArgs & args);

} // namespace flashrt::one_token
