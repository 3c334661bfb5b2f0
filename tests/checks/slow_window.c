// Preloaded in front of the real overlay. The window that PLANT_SLOW names also clears 2 GiB each time that it runs.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define CREATE "_Z14flashrt_createi12flashrt_host"
#define RUN "_Z11flashrt_runP15flashrt_contextPK11ggml_cgraphi"

static const size_t kBytes = (size_t)2 << 30; // far longer than stock's experts take in a tiny model
enum { kMostContexts = 4096 };

struct host { // flashrt_host
    void * backend;
    void * (*stream)(void * backend);
    void * others[4];
};

static struct {
    void * context;
    struct host host;
} made[kMostContexts];
static int count;
static void * memory;

// Also finds what the overlay links, such as CUDA's runtime.
static void * real(const char * name) {
    return dlsym(dlopen("libggml-flashrt.so", RTLD_NOW | RTLD_NOLOAD), name);
}

static long long fired(void) {
    const char * (*ask)(int, long long *) = real("flashrt_fired");
    long long times;
    for (int row = 0; strcmp(ask(row, &times), getenv("PLANT_SLOW")) != 0; ++row) {
    }
    return times;
}

void * create(int device, struct host host) __asm__(CREATE);
void * create(int device, struct host host) {
    if (!memory && ((int (*)(void **, size_t))real("cudaMalloc"))(&memory, kBytes)) {
        abort();
    }
    made[count].host = host;
    return made[count++].context = ((void * (*)(int, struct host))real(CREATE))(device, host);
}

int run(void * context, const void * graph, int first) __asm__(RUN);
int run(void * context, const void * graph, int first) {
    const long long before = fired();
    const int covered = ((int (*)(void *, const void *, int))real(RUN))(context, graph, first);
    if (fired() > before) {
        int index = count - 1;
        while (made[index].context != context) {
            --index;
        }
        void * stream = made[index].host.stream(made[index].host.backend);
        ((int (*)(void *, int, size_t, void *))real("cudaMemsetAsync"))(memory, 0, kBytes, stream);
    }
    return covered;
}
