// What a weight format supplies. Each has a file in this folder, whose name is that of its struct.
//
// For one token, a format keeps the order of stock's vector kernels. There, each of a block's threads sums every
// 128th piece of a row (for floats, every n-th pair). A lane of ours stands for kLaneThreads neighbours:
//
//   kInput, kLaneValues     the form of the input row, and how many values those threads take in one turn
//   dot(slice, unit, sums)  adds the unit-th such run of a slice to those threads' sums
//   term(slice, unit, j)    what that adds to thread j's sum; only where kLaneThreads is 2
//
// For more tokens, it decodes weights to BF16 for the tensor cores, rounded as reference/weights.h says. A block of 64
// is eight words: word 2g + h holds, as pairs, the values 16g + 4h + {0, 2}, {8, 10}, {1, 3} and {9, 11}.
//
//   load(chunk, block, t)   reads words t and t + 4 of a block; a chunk is four blocks
//   .decode(half)           gives word t + 4 * half, too small by kGain
#pragma once

#include "plan/weights.h"

namespace flashrt::formats {

// How one token's row is held, in blocks of 64 values. Quants are stock's q8_1. A format whose bytes hold two values
// that lie 8 or 16 apart has them paired in the same way.
enum class InputForm { quants, quants_by_8, quants_by_16, floats };
constexpr int kInputForms = 4;

// The padding spreads shared memory banks.
struct alignas(16) QuantBlock {
    int32_t quants[16];
    float scales[2];
    float padding[2];
};

// The even quads, then the odd ones.
struct alignas(16) FloatBlock {
    float quads[2][8][4];
};

constexpr int input_block_bytes(InputForm form) {
    return form == InputForm::floats ? sizeof(FloatBlock) : sizeof(QuantBlock);
}

// A piece of one row in shared memory, and the input that it meets.
struct Slice {
    const char * weights;
    const char * input;
    bool half_sums;
};

// Whether batches load in the order that spills least. Its form for GPUs before Hopper has not passed the GPU checks.
#if __CUDA_ARCH__ >= 900
constexpr bool kTunedLoads = true;
#else
constexpr bool kTunedLoads = false;
#endif

constexpr float kSteppedGain = 0x1p32f; // of the formats that decode through SteppedWords

// A format also has kType, and kChunkBytes for 256 values.
struct Defaults {
    static constexpr int kAlignment = 4; // of a row, and of a chunk in it
    static constexpr InputForm kInput = InputForm::quants;
    static constexpr int kLaneThreads = 4, kLaneValues = 64;
    static constexpr bool kDecodes = true;     // it has `load`
    static constexpr bool kSharedBytes = true; // words t and t + 4 come from the same bytes
    static constexpr int kSlotBlocks = 4;      // that the wide matmul copies at once; fewer if they are large
    static constexpr int kRowTiles = 2; // the most that a warp of the narrow matmul takes; more if it decodes cheaply
    static constexpr float kGain = 1.0f;

    // These keep the narrow matmul from spilling registers, which costs it a tenth of its speed. The first is how many
    // words of activations it loads early, beside several tiles of rows. The second is after how many words a warp with
    // so many tiles of sums reads a row anew, where the compiler would keep all that the words have in common.
    static constexpr int kWordsAhead = 4;
    static constexpr int words_together(int /*tiles*/) { return 8; }
};

// Stock takes these on its kernel for floats, which does not quantize the input.
struct FloatDefaults : Defaults {
    static constexpr int kAlignment = 16;
    static constexpr InputForm kInput = InputForm::floats;
    static constexpr int kLaneValues = 8;
    static constexpr bool kSharedBytes = false;
};

} // namespace flashrt::formats
