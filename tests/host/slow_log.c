// Preloaded, it holds up every thread but the main one at each flush, as a busy machine would.
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int fflush(FILE * file) {
    if (syscall(SYS_gettid) != getpid()) {
        usleep(50000);
    }
    return fflush_unlocked(file);
}
