#include "emulator/threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10, kGuardBytes = 16 << 10;
constexpr char kPoison = -1;

struct Backlog {
    std::vector<std::function<void()>> work;
    std::vector<size_t> group_ends;
    size_t done = 0;

    void run_to(size_t end) {
        while (done < end) {
            work[done++]();
        }
        if (done == work.size()) {
            work.clear();
            std::fill(group_ends.begin(), group_ends.end(), done = 0);
        }
    }
};

struct Thread {
    std::unique_ptr<char[]> stack;
    jmp_buf place;
    bool running = false;
    const uint32_t * awaited = nullptr;
    uint32_t seen = 0;
    Backlog backlogs[2];

    bool is_ready() const { return running && (!awaited || *awaited != seen); }
};

struct Meeting {
    int arrived = 0, expected = 0, votes = 0, tallies[2] = {};
    uint32_t round = 0;

    void end_if_full(int everyone) {
        if (arrived && arrived >= (expected ? expected : everyone)) {
            tallies[round++ % 2] = votes;
            arrived = votes = 0;
        }
    }

    int attend(int everyone, bool vote) {
        const uint32_t own = round;
        ++arrived;
        votes += vote;
        end_if_full(everyone);
        if (round == own) {
            await_change(round);
        }
        return tallies[own % 2];
    }
};

struct Warp {
    int running;
    Meeting meeting;
    Words words[2][32]; // a lane may be one exchange ahead of the others
};

alignas(1024) char shared[kSharedBytes + kGuardBytes];
Thread threads[kMostThreads];
Warp warps[kMostThreads / 32];
Meeting barriers[16];
int running;
bool reversed;
jmp_buf launcher;
const std::function<void()> * body;

// The next lane of this warp that can run, or else a thread of the next warp that has one.
[[noreturn]] void pass_on() {
    const unsigned count = (blockDim.x + 31) / 32, step = reversed ? -1 : 1;
    for (unsigned turn = 0, warp = threadIdx.x / 32; turn < count; ++turn, warp = (warp + count + step) % count) {
        for (unsigned i = 1; i <= 32; ++i) {
            const unsigned index = 32 * warp + (threadIdx.x + i * step) % 32;
            if (threads[index].is_ready()) {
                threadIdx.x = index;
                _longjmp(threads[index].place, 1);
            }
        }
    }
    if (running) {
        fault("all threads wait for each other");
    }
    _longjmp(launcher, 1);
}

[[noreturn]] void live() {
    if (!_setjmp(threads[threadIdx.x].place)) {
        _longjmp(launcher, 1);
    }
    for (;;) {
        (*body)();
        Thread & thread = threads[threadIdx.x];
        Warp & warp = warps[threadIdx.x / 32];
        thread.running = false;
        warp.meeting.end_if_full(--warp.running);
        barriers[0].end_if_full(--running);
        if (!_setjmp(thread.place)) {
            pass_on();
        }
    }
}

// Only this start needs a context: switching those costs a system call.
void give_stack(Thread & thread) {
    thread.stack.reset(new char[kStackBytes]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    makecontext(&context, live, 0);
    if (!_setjmp(launcher)) {
        setcontext(&context);
    }
}

void run_block(size_t shared_bytes) {
    std::memset(shared, kPoison, shared_bytes + kGuardBytes);
    std::fill(std::begin(barriers), std::end(barriers), Meeting{});
    running = blockDim.x;
    for (int index = 0; index < running; ++index) {
        Thread & thread = threads[threadIdx.x = index];
        if (!thread.stack) {
            give_stack(thread);
        }
        thread.running = true;
        thread.awaited = nullptr;
        thread.backlogs[copies] = thread.backlogs[mmas] = {};
        warps[index / 32].running = index % 32 + 1;
    }
    threadIdx.x = reversed ? blockDim.x - 1 : 0;
    if (!_setjmp(launcher)) {
        _longjmp(threads[threadIdx.x].place, 1);
    }
    if (std::count(shared + shared_bytes, shared + shared_bytes + kGuardBytes, kPoison) != kGuardBytes) {
        fault("the block wrote past its shared memory");
    }
}

} // namespace

void fault(const char * problem) {
    std::fprintf(stderr, "emulator: error: %s (thread %u of %u in block %u, %u, %u)\n", problem, threadIdx.x,
                 blockDim.x, blockIdx.x, blockIdx.y, blockIdx.z);
    std::abort();
}

void run_grid(dim3 blocks, dim3 size, size_t shared_bytes, const std::function<void()> & kernel) {
    if (!blocks.x || blocks.y - 1 >= 65535 || blocks.z - 1 >= 65535 || size.x - 1 >= kMostThreads ||
        size.y * size.z != 1 || shared_bytes > kSharedBytes) {
        fault("no GPU takes this launch");
    }
    gridDim = blocks;
    blockDim = size;
    threadIdx = {0, 0, 0};
    body = &kernel;
    for (unsigned index = 0; index < blocks.x * blocks.y * blocks.z; ++index) {
        blockIdx = {index % blocks.x, index / blocks.x % blocks.y, index / blocks.x / blocks.y};
        reversed = index % 2;
        run_block(shared_bytes);
    }
}

char * shared_memory() {
    return shared;
}

void await_change(const uint32_t & counter) {
    Thread & thread = threads[threadIdx.x];
    thread.awaited = &counter;
    thread.seen = counter;
    if (!_setjmp(thread.place)) {
        pass_on();
    }
    threads[threadIdx.x].awaited = nullptr;
}

const Words * exchange(const Words & own) {
    Warp & warp = warps[threadIdx.x / 32];
    Words * const all = warp.words[warp.meeting.round % 2];
    all[threadIdx.x % 32] = own;
    warp.meeting.attend(warp.running, false);
    return all;
}

int meet(int barrier, int threads, bool vote) {
    barriers[barrier].expected = threads;
    return barriers[barrier].attend(running, vote);
}

void defer(Pending kind, std::function<void()> work) {
    threads[threadIdx.x].backlogs[kind].work.push_back(std::move(work));
}

void commit(Pending kind) {
    Backlog & backlog = threads[threadIdx.x].backlogs[kind];
    backlog.group_ends.push_back(backlog.work.size());
}

void finish(Pending kind, int groups_left) {
    Backlog & backlog = threads[threadIdx.x].backlogs[kind];
    if (const int groups = int(backlog.group_ends.size()) - groups_left; groups > 0) {
        const size_t end = backlog.group_ends[groups - 1];
        backlog.group_ends.erase(backlog.group_ends.begin(), backlog.group_ends.begin() + groups);
        backlog.run_to(end);
    }
}

void finish_uncommitted_too(Pending kind) {
    Backlog & backlog = threads[threadIdx.x].backlogs[kind];
    backlog.run_to(backlog.work.size());
}

} // namespace emulator
