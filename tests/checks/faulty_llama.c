// Stands in front of libllama.so and imitates an overlay with faults, which the environment chooses.
//
//   PLANT_STATS   lines to print when a context is freed
//   PLANT_FAULT   bit, nan or crash: what happens in a context's sixth batch with logits; skew: in every batch;
//                 stuck: every batch gets the first row that a context gave
//   PLANT_CURE    the switch that prevents the fault
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int batches;

static int planted(const char * fault) {
    const char * chosen = getenv("PLANT_FAULT");
    const char * cure = getenv("PLANT_CURE");
    return chosen && strcmp(chosen, fault) == 0 && !(cure && getenv(cure));
}

float * llama_get_logits(void * context) {
    float * (*real)(void *) = dlsym(RTLD_NEXT, "llama_get_logits");
    float * logits = real(context);
    if (planted("skew")) {
        logits[1000] += 10;
    }
    if (planted("stuck")) {
        static float first[2048];
        batches ? memcpy(logits, first, sizeof first) : memcpy(first, logits, sizeof first);
    }
    if (batches++ == 5) {
        if (planted("bit")) {
            ((unsigned char *)&logits[1000])[0] ^= 1;
        } else if (planted("nan")) {
            logits[1000] = NAN;
        } else if (planted("crash")) {
            fputs("CUDA error: planted\n", stderr);
            _Exit(9);
        }
    }
    return logits;
}

void llama_free(void * context) {
    void (*real)(void *) = dlsym(RTLD_NEXT, "llama_free");
    real(context);
    batches = 0;
    if (getenv("PLANT_STATS") && getenv("FRT_STATS") && !getenv("GGML_CUDA_FLASHRT_DISABLE")) {
        fputs(getenv("PLANT_STATS"), stderr);
    }
}
