// Windows whose BF16 weights are read as they lie: by the slim matmul, or else by cuBLAS.
#include "lower/families.h"

namespace flashrt::batched {

bool is_read_in_order(const Weights & matrix, int tokens, Level level, const Device & device) {
    const Tuning & tuning = device.tuning;
    const bool is_small = SlimArgs::runs_on(device) && matrix.rows % 4 == 0 &&
                          int64_t(matrix.rows) * matrix.row_bytes <= tuning.small_bf16_bytes;
    return matrix.format == GGML_TYPE_BF16 && !matrix.fp8 && matrix.width % 8 == 0 && level == Level::reordered &&
           (is_small || tokens > tuning.most_bf16_tokens);
}

void multiply_in_order(Lowering & to, const MatmulArgs & all) {
    if (!all.products[0].matrix.data || to.try_add(SlimArgs{all})) {
        return;
    }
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
