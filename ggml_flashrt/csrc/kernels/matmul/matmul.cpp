// `configure` of the kernels that make a matmul's operands.
#include <algorithm>

#include "kernels/matmul/exact.h"
#include "kernels/matmul/fp8.h"

namespace flashrt {

Grid batched::configure(StageArgs & args, const Device &) {
    const int parts = std::max(ceil_div(args.width / 4, args.quads() * StageArgs::kRowThreads), 1);
    return {{args.rows, parts}, StageArgs::kRowThreads + (args.routing.groups.pairs ? 32 : 0)};
}

Grid exact::configure(QuantizeArgs & args, const Device &) {
    return {{ceil_div(args.rows, QuantizeArgs::kWarps)}, 32 * QuantizeArgs::kWarps};
}

Grid fp8::configure(CopyArgs & args, const Device &) {
    const int rows = round_up(args.matrix.rows, kPanelSide);
    return {{rows / CopyArgs::kWarps, ceil_div(args.matrix.width, kPanelSide)}, 32 * CopyArgs::kWarps};
}

} // namespace flashrt
