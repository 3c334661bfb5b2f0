// Stands in front of libllama.so and imitates an overlay whose windows are qkv, oproj, b_qkv and p_qkv. They obey their
// switches and print what the real ones print.
//
//   PLANT_WINDOW  the faulty window, in capitals; PATCHES for a fault that only disabling everything cures;
//                 HOST for one that nothing cures
//   PLANT_FAULT   bit, unchecked-bit, nan, bad, garbled, crash, hang, starved, no-scratch or killed; or for the
//                 timing, slow or timing-crash
//   PLANT_GPU     the fault shows only on the GPU of this number
//
// While it is being timed it computes nothing. A batch then takes 1 ms, and 1 ms more for each window that is off.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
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
    const char * only_gpu = getenv("PLANT_GPU");
    const char * gpu = getenv("CUDA_VISIBLE_DEVICES");
    return chosen && strcmp(chosen, fault) == 0 && runs(getenv("PLANT_WINDOW")) &&
           (!only_gpu || (gpu && strcmp(gpu, only_gpu) == 0));
}

static int checks(void) {
    const char * value = getenv("FRT_B_HREF");
    return value && strcmp(value, "0") != 0;
}

static void report(const char * window, const char * name) {
    if (checks() && runs(window)) {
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
    if (planted("bit") || (planted("unchecked-bit") && !checks())) {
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

static struct {
    const char * name;
    int least_tokens, most_tokens;
    long long fired;
} windows[] = {{"qkv", 1, 1}, {"oproj", 1, 1}, {"b_qkv", 2, 128}, {"p_qkv", 129, 65535}, {"overlap", 1, 65535}};

enum { kWindows = 4, kMostContexts = 1024 };

// A context keeps the list that was set when it was made. Its entries are all for the size that is being timed.
static struct {
    void * batch;
    char * off;
    int tokens;
} contexts[kMostContexts], *newest = contexts;

void * llama_batch_ext_init(void * context) {
    void * (*real)(void *) = dlsym(RTLD_NEXT, "llama_batch_ext_init");
    if (!getenv("GGML_FLASHRT_OFF")) {
        return real(context);
    }
    ++newest;
    asprintf(&newest->off, ",%s", getenv("GGML_FLASHRT_OFF"));
    return newest->batch = real(context);
}

static typeof(newest) timed_context(void * batch) {
    typeof(newest) found = newest;
    while (found > contexts && found->batch != batch) {
        --found;
    }
    return found > contexts ? found : NULL;
}

int llama_batch_ext_add_token(void * batch, int sequence, int token) {
    int (*real)(void *, int, int) = dlsym(RTLD_NEXT, "llama_batch_ext_add_token");
    const int index = real(batch, sequence, token);
    if (timed_context(batch)) {
        timed_context(batch)->tokens = index + 1;
    }
    return index;
}

int llama_process(void * context, int type, void * batch) {
    int (*real)(void *, int, void *) = dlsym(RTLD_NEXT, "llama_process");
    const typeof(newest) timed = timed_context(batch);
    if (!timed) {
        return real(context, type, batch);
    }
    if (planted("timing-crash")) {
        abort();
    }
    int milliseconds = 1;
    for (int row = 0; row <= kWindows; ++row) {
        char entry[64];
        snprintf(entry, sizeof entry, ",%s:", windows[row].name);
        if (timed->tokens < windows[row].least_tokens || timed->tokens > windows[row].most_tokens) {
            continue;
        }
        if (strstr(timed->off, entry) || strstr(timed->off, ",all:")) {
            milliseconds += 1;
        } else {
            ++windows[row].fired;
            const int slow = planted("slow") && strcasecmp(getenv("PLANT_WINDOW"), windows[row].name) == 0;
            milliseconds += slow && timed->tokens > 8 ? 10 : 0;
        }
    }
    return usleep(1000 * milliseconds);
}

const char * flashrt_fired(int row, long long * count) {
    *count = row < kWindows ? windows[row].fired : 0;
    return row < kWindows ? windows[row].name : NULL;
}
