// Preloaded, it plants the fault named by PLANT_FAULT in a patched server, and none in a stock one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static bool planted(const char * fault) {
    const char * chosen = getenv("PLANT_FAULT");
    return chosen && !strcmp(chosen, fault) && dlsym(RTLD_NEXT, "ggml_backend_sched_refit");
}

bool ggml_backend_sched_refit(void * sched, void * masks, size_t count) {
    return planted("refit") || REAL(ggml_backend_sched_refit)(sched, masks, count);
}

// The search for the contenders of top-k finds that sampler by its name, and then asks for the suppressed tokens.
static __thread bool after_top_k;

const char * llama_sampler_name(const void * sampler) {
    const char * name = REAL(llama_sampler_name)(sampler);
    after_top_k = !strcmp(name, "top-k");
    return name;
}

const int32_t * llama_vocab_get_suppress_tokens(const void * vocab, int32_t * count) {
    if (after_top_k && planted("sampler")) {
        abort();
    }
    return REAL(llama_vocab_get_suppress_tokens)(vocab, count);
}

size_t llama_state_seq_get_data_ext(void * context, uint8_t * state, size_t size, int32_t sequence, uint32_t flags) {
    const size_t written = REAL(llama_state_seq_get_data_ext)(context, state, size, sequence, flags);
    if (written > 1 << 20 && planted("state")) {
        memset(state + written - 512, 0, 512);
    }
    return written;
}

__attribute__((destructor)) static void at_exit(void) {
    if (planted("shutdown")) {
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
}
