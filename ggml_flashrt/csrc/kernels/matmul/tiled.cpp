#include "kernels/matmul/tiled.h"

namespace flashrt::batched {

Grid configure(TiledArgs & args, const Device & device) {
    int blocks = 0;
    for (int i = 0; i < 3; ++i) {
        args.first_blocks[i] = blocks;
        blocks += TiledArgs::row_tiles(args.products[i]) * args.column_tiles(args.products[i]);
    }
    return device.shared_bytes < TiledArgs::kRoom ? refuse("the tiles do not fit in shared memory")
                                                  : Grid{{blocks}, 32 * TiledArgs::kWarps};
}

} // namespace flashrt::batched
