// Sends llama-server a SIGTERM at the moment that SIGNAL_AT names:
// "start", as soon as it has a handler, or "lock", when its main thread is about to wait with the queue locked.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int armed;

static void signal_at(const char * moment) {
    if (gettid() == getpid() && armed && strcmp(getenv("SIGNAL_AT"), moment) == 0) {
        armed = 0;
        raise(SIGTERM);
    }
}

int sigaction(int number, const struct sigaction * action, struct sigaction * old) {
    const int result = ((typeof(&sigaction))dlsym(RTLD_NEXT, "sigaction"))(number, action, old);
    if (number == SIGTERM && action) {
        armed = 1;
        signal_at("start");
    }
    return result;
}

int pthread_cond_clockwait(pthread_cond_t * condition, pthread_mutex_t * mutex, clockid_t clock,
                           const struct timespec * end) {
    signal_at("lock");
    return ((typeof(&pthread_cond_clockwait))dlsym(RTLD_NEXT, "pthread_cond_clockwait"))(condition, mutex, clock, end);
}
