// Hands a matmul to its format's kernels.
#include "kernels/formats/list.h"
#include "kernels/matmul/narrow.h"
#include "kernels/matmul/tiled.h"
#include "kernels/matmul/wide.h"

namespace flashrt::batched {

void launch(const Queue & queue, const Grid & grid, const NarrowArgs & args) {
    formats::All::with(args.format(), [&](auto format) { launch_narrow<decltype(format)>(queue, grid, args); });
}

void launch(const Queue & queue, const Grid & grid, const TiledArgs & args) {
    formats::All::with(args.format(), [&](auto format) { launch_tiled<decltype(format)>(queue, grid, args); });
}

void launch(const Queue & queue, const Grid & grid, const WideArgs & args) {
    formats::All::with(args.format(), [&](auto format) { launch_wide<decltype(format)>(queue, grid, args); });
}

} // namespace flashrt::batched
