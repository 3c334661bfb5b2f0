#include "kernels/matmul/library.h"

#include <algorithm>

namespace flashrt::batched {

Grid configure(LibraryArgs &, const Device &) {
    return {};
}

Grid configure(FinishArgs & args, const Device &) {
    int most_rows = 0;
    for (const Product & product : args.products) {
        if (product.matrix.rows % 4) {
            return refuse("the output rows do not come in fours");
        }
        most_rows = std::max(most_rows, product.matrix.rows);
    }
    return {{args.tokens, ceil_div(most_rows / 4, FinishArgs::kThreads), args.count}, FinishArgs::kThreads};
}

} // namespace flashrt::batched
