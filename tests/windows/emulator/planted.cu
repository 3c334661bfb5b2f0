// Reverses a row through shared memory, with the fault that its argument names. Fails if the row is wrong.
#include <string>

#include "core/launch.cuh"
#include "kernels/ptx/transfer.cuh"

using namespace flashrt;

constexpr int kThreads = 64;

struct Args {
    std::string fault;
    float4 *in, *out;
};

__global__ void reverse(Args args) {
    extern __shared__ __align__(16) float4 quads[];
    __shared__ Barrier barrier;
    copy_async(quads + threadIdx.x + (args.fault == "overrun"), args.in + threadIdx.x);
    commit_copies();
    if (args.fault != "no-wait") {
        await_copies<0>();
    }
    if (threadIdx.x == 0) {
        barrier.init(kThreads + (args.fault == "deadlock"));
    }
    if (args.fault != "no-barrier") {
        __syncthreads();
        barrier.arrive();
        barrier.wait();
    }
    if (args.fault == "unknown") {
        asm volatile("brkpt;");
    }
    char * const out = reinterpret_cast<char *>(args.out) + 4 * (args.fault == "misaligned");
    reinterpret_cast<float4 *>(out)[threadIdx.x] = quads[kThreads - 1 - threadIdx.x];
}

int main(int, char ** words) {
    float4 in[kThreads], out[kThreads + 1];
    for (int i = 0; i < kThreads; ++i) {
        in[i].x = i;
    }
    launch_kernel({}, {{1}, kThreads, sizeof(in)}, reverse, {words[1], in, out});
    for (int i = 0; i < kThreads; ++i) {
        if (out[i].x != kThreads - 1 - i) {
            return std::fputs("the row is wrong\n", stderr), 1;
        }
    }
}
