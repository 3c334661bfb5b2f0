// Windows whose products go to cuBLAS.
#include "lower/families.h"

namespace flashrt::batched {

bool suits_library(const Weights & matrix, int tokens, Level level, const Device & device) {
    return device.trials.cublas && matrix.format == GGML_TYPE_BF16 && !matrix.fp8 && matrix.width % 8 == 0 &&
           level == Level::reordered && tokens > device.tuning.most_bf16_tokens;
}

void multiply_by_library(Lowering & to, const MatmulArgs & all) {
    FinishArgs finish{all.tokens};
    for (const Product & product : all.products) {
        const bool reshaped = product.activation.kind || product.merge.residual;
        const float * sums[2] = {};
        for (int side = 0; side < 2; ++side) {
            if (const Weights & matrix = side ? product.up : product.matrix; matrix.data) {
                float * out = reshaped ? to.scratch.take<float>(size_t(all.tokens) * matrix.rows) : product.merge.out;
                sums[side] = to.add(LibraryArgs{matrix, product.in, all.tokens, out}).sums;
            }
        }
        if (sums[0] && (reshaped || product.matrix.scale || product.matrix.bias)) {
            std::copy_n(sums, 2, finish.sums[finish.count]);
            finish.products[finish.count++] = product;
        }
    }
    if (const Product & first = finish.products[0]; first.staged) {
        to.add(Staged<FinishArgs>{finish,
                                  {{nullptr, first.matrix.rows, all.tokens, {}, nullptr, first.staged}, {}, true}});
    } else if (finish.count) {
        to.add(finish);
    }
}

} // namespace flashrt::batched
