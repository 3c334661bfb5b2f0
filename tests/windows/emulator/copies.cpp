// Asynchronous copies, and the barriers in shared memory that they report to.
//
// A thread's own copy spoils its place at once and lands when the thread waits for it. A bulk copy lands at once.
#include <unordered_map>

#include "emulator/instructions.h"
#include "emulator/runtime.h"

namespace emulator {
namespace {

struct Barrier {
    int arrivals, missing;
    int64_t bytes = 0;
    uint32_t phase = 0;

    void update(int arrived, int64_t more_bytes) {
        missing -= arrived;
        bytes += more_bytes;
        if (missing < 0) {
            fault("a barrier has more arrivals than it counts");
        }
        if (!missing && !bytes) {
            missing = arrivals;
            ++phase;
        }
    }
};

std::unordered_map<uint32_t, Barrier> barriers;

const char * global_at(uint64_t address, int alignment) {
    if (address % alignment) {
        fault("a copy's source is misaligned");
    }
    return reinterpret_cast<const char *>(address);
}

void start_copy(uint32_t shared, uint64_t global, int bytes, bool wanted) {
    char * const to = shared_at(shared, bytes);
    const char * const from = wanted ? global_at(global, bytes) : nullptr;
    std::memset(to, -1, bytes);
    defer(copies, [=] { from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes); });
}

template <int kBytes>
void start_whole_copy(Operands o) {
    start_copy(o.in[0], o.in[1], kBytes, true);
}

void copy_bulk(Operands o) {
    const uint32_t bytes = o.in[2];
    if (!bytes || bytes % 16) {
        fault("a bulk copy is not of whole pieces of 16 bytes");
    }
    std::memcpy(shared_at(o.in[0], 16), global_at(o.in[1], 16), bytes);
    barriers.at(o.in[3]).update(0, -int64_t(bytes));
}

void copy_box(Operands o) {
    const CUtensorMap & map = *reinterpret_cast<const CUtensorMap *>(o.in[1]);
    const uint32_t start = o.in[0];
    const int64_t first_word = int32_t(o.in[2]), first_row = int32_t(o.in[3]);
    shared_at(start, 128);
    global_at(4 * first_word, 16);
    for (uint32_t row = 0, to = start; row < map.box[1]; ++row) {
        for (uint32_t word = 0; word < map.box[0]; ++word, to += 4) {
            const uint64_t x = first_word + word, y = first_row + row;
            const uint32_t value = x < map.sizes[0] && y < map.sizes[1] ? map.data[y * map.row_bytes / 4 + x] : 0;
            std::memcpy(shared_at(map.swizzled ? swizzle(to) : to), &value, 4);
        }
    }
    barriers.at(o.in[4]).update(0, -4 * int64_t(map.box[0] * map.box[1]));
}

void await_phase(Operands o) {
    const Barrier & barrier = barriers.at(o.in[0]);
    while (barrier.phase % 2 == uint32_t(o.in[1])) {
        await_change(barrier.phase);
    }
    o.out(0) = true;
}

} // namespace

Instruction copy_instruction(const std::string & text) {
    return search(
        text, {{"cp.async.c[ag].*cache_hint", [](Operands o) { start_copy(o.in[0], o.in[1], o.in[2], o.in[3]); }},
               {"@p cp.async.cg.*, 16;", [](Operands o) { o.in[2] ? start_whole_copy<16>(o) : void(); }},
               {"^cp.async.cg.*, 16;", start_whole_copy<16>},
               {"^cp.async.ca.*, 8;", start_whole_copy<8>},
               {"^cp.async.ca.*, 4;", start_whole_copy<4>},
               {"^cp.async.commit_group", [](Operands) { commit(copies); }},
               {"^cp.async.wait_group", [](Operands o) { finish(copies, o.in[0]); }},
               {"^cp.async.mbarrier.arrive.noinc",
                [](Operands o) { finish_uncommitted_too(copies), barriers.at(o.in[0]).update(1, 0); }},
               {"^cp.async.bulk.tensor.2d", copy_box},
               {"^cp.async.bulk.shared", copy_bulk},
               {"^mbarrier.init", [](Operands o) { barriers[o.in[0]] = {int(o.in[1]), int(o.in[1])}; }},
               {"^mbarrier.arrive.expect_tx", [](Operands o) { barriers.at(o.in[0]).update(1, uint32_t(o.in[1])); }},
               {"^mbarrier.expect_tx", [](Operands o) { barriers.at(o.in[0]).update(0, uint32_t(o.in[1])); }},
               {"mbarrier.arrive.shared", [](Operands o) { barriers.at(o.in[0]).update(1, 0); }},
               {"mbarrier.(try|test)_wait.parity", await_phase}});
}

} // namespace emulator
