// The C interface of libflashrt-policy. One thread at a time may use a policy.
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct ggml_tensor;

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

// How the graphs are written and run. A policy opens with all of this off.
typedef struct frt_policy_form {
    bool folded;   // adaRMS's shifts become biases of the products that follow, so every norm is a plain one
    bool measures; // an inference also finds what frt_policy_input_amax gives
    bool (*callback)(struct ggml_tensor * node, bool ask, void * state); // ggml's evaluation callback, or null
    void * state;
} frt_policy_form;

// The version of this interface.
FRT_POLICY_API int32_t frt_policy_version(void);

// Why this thread's last call returned null or false.
FRT_POLICY_API const char * frt_policy_error(void);

FRT_POLICY_API frt_policy * frt_policy_open(const char * path, frt_policy_options options);
FRT_POLICY_API void frt_policy_close(frt_policy * policy);

// Drops the graphs and opens the backends again, so that they read the environment anew. The weights stay.
FRT_POLICY_API bool frt_policy_restart(frt_policy * policy, frt_policy_form form);

// The GPU's name, or "CPU".
FRT_POLICY_API const char * frt_policy_device(const frt_policy * policy);

// `pixels` is [views][3][side][side], in [-1, 1]. `noise` and `actions` are [chunk][action width], normalised.
FRT_POLICY_API bool frt_policy_infer(frt_policy * policy, const float * pixels, int32_t views, const int32_t * tokens,
                                     int32_t count, const float * noise, float * actions);

// The name of a weight of the prefix's or the expert's layers, or null past the last. `amax` gets the largest magnitude
// of its input in the latest inference, over all steps.
FRT_POLICY_API const char * frt_policy_input_amax(const frt_policy * policy, int32_t index, float * amax);

// The graph for `views` images and `count` tokens, built on first use and kept. 32 prompt lengths share each.
FRT_POLICY_API struct ggml_cgraph * frt_policy_graph(frt_policy * policy, int32_t views, int32_t count);

// How many graphs have been built since the last start.
FRT_POLICY_API int32_t frt_policy_graphs(const frt_policy * policy);

#ifdef __cplusplus
}
#endif
