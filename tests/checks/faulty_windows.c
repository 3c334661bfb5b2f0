// Stands in front of libllama.so and imitates an overlay whose windows are qkv, oproj, b_qkv and p_qkv. They obey their
// switches and print what the real ones print.
//
//   PLANT_WINDOW  the faulty window, in capitals; PATCHES for a fault that only disabling everything cures;
//                 HOST for one that nothing cures
//   PLANT_FAULT   bit, nan, bad, garbled, crash, hang, starved, no-scratch or killed
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int runs(const char * window) {
    char name[64];
    snprintf(name, sizeof name, "GGML_FLASHRT_NO_%s", window);
    const int batched = window[1] == '_';
    const int off =
        getenv(name) || getenv("GGML_CUDA_FLASHRT_DISABLE") || (batched && getenv("GGML_FLASHRT_NO_BATCHED"));
    return !off || strcmp(window, "HOST") == 0;
}

static int planted(const char * fault) {
    const char * chosen = getenv("PLANT_FAULT");
    return chosen && strcmp(chosen, fault) == 0 && runs(getenv("PLANT_WINDOW"));
}

static void report(const char * window, const char * name) {
    if (getenv("FRT_B_HREF") && runs(window)) {
        const int bad = planted("bad") && strcmp(getenv("PLANT_WINDOW"), window) == 0;
        fprintf(stderr, "frt-href %s call 1 product checked 768 worst 1.00e-07 bad %d\n", name, 3 * bad);
    }
}

float * llama_get_logits(void * context) {
    float * (*real)(void *) = dlsym(RTLD_NEXT, "llama_get_logits");
    float * logits = real(context);
    report("P_QKV", "p_qkv");
    report("B_QKV", "b_qkv");
    if (getenv("FRT_STATS")) {
        fprintf(stderr, "frt-stats qkv fired=%d\nfrt-stats oproj fired=%d\n", runs("QKV"), runs("OPROJ"));
    }
    if (planted("bit")) {
        *(unsigned char *)logits ^= 1;
    } else if (planted("nan")) {
        *logits = NAN;
    } else if (planted("garbled")) {
        fputs("frt-href b_qkv call 2 prod\n", stderr);
    } else if (planted("no-scratch")) {
        fputs("flashrt: no GPU memory for scratch, so stock kernels run in place of some windows\n", stderr);
    } else if (planted("crash") || planted("starved")) {
        fprintf(stderr, "CUDA error: %s\n", planted("crash") ? "planted" : "out of memory");
        abort();
    } else if (planted("hang")) {
        alarm(alarm(0) ? 1 : 0); // brings the worker's own limit forward, if it has one
        sleep(60);
    } else if (planted("killed")) {
        raise(SIGKILL);
    }
    return logits;
}
