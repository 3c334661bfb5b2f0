// What the overlay reads from a launch of stock's attention, with no GPU.
#include "ggml.h"
#include "match/stock_rules.h"
#include "probe/probe.h"

using namespace flashrt;

static AttentionPlan lone_query(int k_type, int v_type, float cap = 0) {
    AttentionPlan plan{128, 32, 4, 1, 4096};
    plan.k.type = ggml_type(k_type);
    plan.v.type = ggml_type(v_type);
    plan.cap = cap;
    return plan;
}

// The number of splits of a lone query: zero if we do not have the kernel's bits, and -1 if its name cannot be read.
PROBE_API int frt_read_splits(const char * name, int blocks_x, int blocks_y, int shared_bytes) {
    const auto splitting = read_splitting({name, blocks_x, blocks_y, 32, 4, size_t(shared_bytes)},
                                          lone_query(GGML_TYPE_F16, GGML_TYPE_F16));
    return splitting ? splitting->count : -1;
}

// Whether an answer for an F16 cache and no soft cap would be used again for this one.
PROBE_API bool frt_shares_splitting(int k_type, int v_type, float cap) {
    return splitting_key(lone_query(k_type, v_type, cap)) == splitting_key(lone_query(GGML_TYPE_F16, GGML_TYPE_F16));
}
