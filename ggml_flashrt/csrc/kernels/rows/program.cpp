#include "kernels/rows/program.h"

#include <algorithm>

namespace flashrt {

Grid configure(ProgramArgs & args, const Device &) {
    const bool in_one = args.overwrites_operand && args.values <= kMaxNormWidth;
    args.piece = args.width ? args.width : in_one ? args.values : std::min(args.values, 1024);
    args.piece_threads = std::min<int>(round_up(args.piece / 4, 32), ProgramArgs::kMostThreads);
    const int pieces = args.piece_threads == 32 ? ProgramArgs::kShortPieces : 1;
    const int blocks = (args.values - 1) / (pieces * args.piece) + 1;
    if (args.overwrites_operand && blocks > 1) {
        return refuse("the output overwrites what other blocks read");
    }
    return {{blocks}, pieces * args.piece_threads};
}

Grid configure(ZeroArgs &, const Device &) {
    return {};
}

} // namespace flashrt
