// The weight formats that kernels can read.
#pragma once

#include "kernels/formats/bf16.h"
#include "kernels/formats/f16.h"
#include "kernels/formats/f32.h"
#include "kernels/formats/f8_e4m3.h"
#include "kernels/formats/mxfp4.h"
#include "kernels/formats/nvfp4.h"
#include "kernels/formats/q4_k.h"
#include "kernels/formats/q5_k.h"
#include "kernels/formats/q6_k.h"
#include "kernels/formats/q8_0.h"

namespace flashrt::formats {

template <typename First, typename... Others>
struct List {
    // The form of the input, if they all read the same.
    static constexpr bool kOneInput = ((Others::kInput == First::kInput) && ...);
    static constexpr InputForm kInput = First::kInput;

    static constexpr bool has(Format format) { return ((format == Others::kType) || ... || (format == First::kType)); }

    // Calls `use` with the struct of a format that the list has.
    template <typename Use>
    static constexpr void with([[maybe_unused]] Format format, Use && use) {
        if constexpr (sizeof...(Others) > 0) {
            if (format != First::kType) {
                return List<Others...>::with(format, use);
            }
        }
        use(First());
    }
};

using All = List<nvfp4, q8_0, q4_k, q6_k, mxfp4, bf16, f8_e4m3, q5_k, f32, f16>;

// A format's constants, for host code. All are zero if there is no such format.
struct Geometry {
    int chunk_bytes, alignment, lane_threads, lane_values, row_tiles;
    InputForm input;
    bool decodes;
};

constexpr Geometry geometry(Format format) {
    Geometry found{};
    if (All::has(format)) {
        All::with(format, [&](auto f) {
            found = {f.kChunkBytes, f.kAlignment, f.kLaneThreads, f.kLaneValues, f.kRowTiles, f.kInput, f.kDecodes};
        });
    }
    return found;
}

} // namespace flashrt::formats
