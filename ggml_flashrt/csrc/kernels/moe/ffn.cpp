#include "kernels/moe/ffn.h"

#include <algorithm>

namespace flashrt::one_token {

// An SM left empty would take two blocks of the next kernel, and hold that one up. So idle blocks fill the GPU.
Grid configure(RouterArgs & args, const Device & device) {
    args.stock_threads = stock_float_threads(args.input.width);
    const size_t bytes = args.row_floats() * sizeof(float) + 2 * args.router.weights.row_bytes;
    if (bytes + 1024 > device.shared_bytes) {
        return refuse("the router's rows do not fit in shared memory");
    }
    return {{std::max(ceil_div(args.rows(), 2), device.sm_count)}, kThreads, bytes};
}

Grid configure(GluArgs & args, const Device & device) {
    return plan_share(args.share, args.input.layout.bytes, device, device.sm_count);
}

Grid configure(DownArgs & args, const Device & device) {
    const int slots = args.route.gating.slots;
    args.shared_form = formats::geometry(args.shared.format).input;
    args.routed_form = formats::geometry(args.routed.format).input;
    const int shared_bytes = input_bytes(args.shared_form, args.shared.width);
    const int slot_bytes = input_bytes(args.routed_form, args.routed.width);
    args.routed_base = shared_bytes - input_bytes(args.routed_form, args.shared.width);
    args.share.add(args.shared, 0, 0);
    args.share.add(args.routed, slots, shared_bytes, slot_bytes);
    return plan_share(args.share, shared_bytes + slots * slot_bytes, device, device.sm_count);
}

} // namespace flashrt::one_token
