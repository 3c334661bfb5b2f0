// The C interface of libflashrt-policy. One thread at a time may use a policy.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define FRT_POLICY_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct frt_policy frt_policy;

typedef struct frt_policy_options {
    int32_t chunk;   // actions in a chunk; 0 for the model's number
    int32_t threads; // of the CPU backend
    bool cpu;        // even where there is a GPU
} frt_policy_options;

// The version of this interface.
FRT_POLICY_API int32_t frt_policy_version(void);

// Why this thread's last call returned null or false.
FRT_POLICY_API const char * frt_policy_error(void);

FRT_POLICY_API frt_policy * frt_policy_open(const char * path, frt_policy_options options);
FRT_POLICY_API void frt_policy_close(frt_policy * policy);

// The GPU's name, or "CPU".
FRT_POLICY_API const char * frt_policy_device(const frt_policy * policy);

// `pixels` is [views][3][side][side], in [-1, 1]. `noise` and `actions` are [chunk][action width], normalised.
FRT_POLICY_API bool frt_policy_infer(frt_policy * policy, const float * pixels, int32_t views, const int32_t * tokens,
                                     int32_t count, const float * noise, float * actions);

// The graph for `views` images and `count` tokens, built on first use and kept. 32 prompt lengths share each.
FRT_POLICY_API struct ggml_cgraph * frt_policy_graph(frt_policy * policy, int32_t views, int32_t count);

// How many graphs have been built.
FRT_POLICY_API int32_t frt_policy_graphs(const frt_policy * policy);

#ifdef __cplusplus
}
#endif
