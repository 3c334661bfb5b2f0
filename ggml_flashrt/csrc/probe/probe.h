// The native helper that the Python harness loads. It needs no GPU.
#pragma once

#define PROBE_API extern "C" __attribute__((visibility("default")))
