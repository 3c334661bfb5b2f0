#include "lower/tuning.h"

namespace flashrt {
namespace {

constexpr Tuning h100() {
    Tuning tuning{};
    tuning.cluster_blocks = 8;     // larger ones were slower than one more kernel
    tuning.held_bytes = 118 << 10; // a larger block finds no room beside the kernel before it
    tuning.tile_bytes = 150 << 10;
    tuning.short_ring = {111 << 10, 3200}; // under half an SM, so that the next kernel finds room beside this one
    tuning.long_ring = {160 << 10, 4800};
    tuning.long_block_bytes = 400 << 10;
    tuning.long_cells = 4096;
    tuning.most_runs = 8;
    tuning.most_f16_runs = 2;
    tuning.most_reread_values = 16 << 20;
    tuning.read_ahead_bytes = 3 << 20; // more does not stay in L2
    tuning.wide_tile_cost = 100;       // decoding hardly overlaps the MMAs
    tuning.mma_tile_cost = 40;
    tuning.most_bf16_tokens = 16; // stock turns to cuBLAS there
    tuning.small_bf16_bytes = 16 << 20;
    tuning.narrow_bytes = 76 << 10;
    tuning.slim_bytes = 112 << 10; // the next kernel finds room beside this one
    return tuning;
}

// No other GPU has been measured.
constexpr Tuning without_clusters(Tuning tuning) {
    tuning.cluster_blocks = 0;
    return tuning;
}

struct Row {
    int compute_capability, least_sms;
    Tuning tuning;
};

// A slice of an H100 may have no room for a cluster.
constexpr Row kRows[] = {{90, 100, h100()}};

} // namespace

Device describe_device(int compute_capability, int sm_count, size_t shared_bytes, bool wgmma) {
    Device device{compute_capability, sm_count, shared_bytes, wgmma && compute_capability == 90,
                  without_clusters(h100())};
    for (const Row & row : kRows) {
        if (compute_capability == row.compute_capability && sm_count >= row.least_sms) {
            device.tuning = row.tuning;
        }
    }
    return device;
}

std::optional<Device> standing_in(const Device & device, int compute_capability) {
    constexpr Device kOthers[] = {
        {80, 108, 163 << 10}, {89, 128, 99 << 10}, {120, 170, 99 << 10}}; // A100, RTX 4090 and 5090
    for (const Device & other : kOthers) {
        if (other.compute_capability == compute_capability && device.compute_capability == 90) {
            return describe_device(compute_capability, other.sm_count, other.shared_bytes, false);
        }
    }
    return compute_capability ? std::nullopt : std::optional(device);
}

} // namespace flashrt
