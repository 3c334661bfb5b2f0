#include "kernels/rows/heads.h"

namespace flashrt {

Grid configure(HeadsArgs & args, const Device &) {
    int shares = 0;
    for (int heads : args.heads) {
        shares += ceil_div(heads, args.warp_heads());
    }
    return {{ceil_div(shares, HeadsArgs::kWarps), args.tokens}, 32 * HeadsArgs::kWarps};
}

} // namespace flashrt
