// The calibration file that FRT_FP8 names. docs/calibration.md has its format.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace flashrt::fp8 {

struct Scales {
    float input, weight;
    uint64_t fingerprint; // FNV-1a of the middle kFingerprintBytes of the weights
};

constexpr size_t kFingerprintBytes = 4096;

// The products that are to run in FP8, by the name of their weight. Throws a std::exception that names the fault.
std::map<std::string, Scales> read_scales(const std::string & path);

} // namespace flashrt::fp8
