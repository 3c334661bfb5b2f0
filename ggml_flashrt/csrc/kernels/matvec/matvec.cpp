#include "kernels/matvec/matvec.h"

#include <algorithm>

namespace flashrt::one_token {

Grid configure(PrepareArgs &, const Device &) {
    return {{}, kThreads};
}

Grid configure(MatvecArgs & args, const Device & device) {
    Grid grid = plan_share(args.share, args.input.layout.bytes, device, std::max(1, device.sm_count / args.slots));
    grid.blocks.y = args.slots;
    return one_to_an_sm(grid, device);
}

} // namespace flashrt::one_token
