#include "kernels/moe/groups.h"

namespace flashrt::batched {

Grid configure(LogitsArgs & args, const Device &) {
    const LogitsTile tile = is_wide(args.tokens) ? kWideLogits : kNarrowLogits;
    return {{ceil_div(args.rows(), 16 * tile.expert_tiles), ceil_div(args.tokens, 8 * tile.token_tiles)},
            32 * tile.warps};
}

Grid configure(CombineArgs & args, const Device &) {
    if (args.width % 4) {
        return refuse("the output rows do not come in fours");
    }
    return {{args.tokens, ceil_div(args.width / 4, CombineArgs::kThreads)}, CombineArgs::kThreads};
}

} // namespace flashrt::batched
