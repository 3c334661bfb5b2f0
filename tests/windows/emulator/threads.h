// A grid's threads, as coroutines of the calling thread. Blocks run one after another.
//
// A thread runs until it must wait for another, and so does a warp. Odd blocks take their threads in reverse, so a
// missing barrier shows in one of the two orders.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kMostThreads = 1024;
constexpr size_t kSharedBytes = 227 << 10;

// Ends the process with a line that names the running thread.
[[noreturn]] void fault(const char * problem);

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()> & kernel);

// The block's dynamic shared memory, which starts as NaNs and has the address zero.
char * shared_memory();

// Lets other threads run until `counter` has changed.
void await_change(const uint32_t & counter);

// What a lane hands to its warp.
struct Words {
    uint32_t of[6];
};

// Waits for the warp's lanes, and returns what all 32 gave. That holds until this lane's next call.
const Words * exchange(const Words & own);

// Waits until `threads` have reached this barrier, or with zero all that still run. Returns how many had `vote`.
int meet(int barrier, int threads, bool vote);

// Work that this thread has started, and that is done only when it waits for it.
enum Pending { copies, mmas };
void defer(Pending kind, std::function<void()> work);
void commit(Pending kind);
void finish(Pending kind, int groups_left);
void finish_uncommitted_too(Pending kind);

} // namespace emulator
