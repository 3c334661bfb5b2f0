#include "kernels/recurrent/recurrent.h"

#include "core/carver.h"

namespace flashrt::recurrent {

Grid configure(SaveArgs & args, const Device &) {
    return {{SaveArgs::kBlocks, args.sequences}, SaveArgs::kThreads};
}

Grid configure(ShortArgs & args, const Device &) {
    const int shared_columns = args.kind == RecurrentPlan::mamba ? args.columns() / args.groups : args.head_size;
    if (args.steps() > ShortArgs::kMostSteps || shared_columns % ShortArgs::kColumns || args.head_size % 32 ||
        args.groups > Carver::kCounters) {
        return refuse("the steps are many, or a block's columns would not share their keys");
    }
    return {{args.columns() / args.block_columns, args.sequences},
            kColumnThreads * ShortArgs::kColumns,
            args.steps() * sizeof(ShortArgs::Step)};
}

Grid configure(ConvolveArgs & args, const Device &) {
    if (args.head_size % ScanArgs::kColumns || args.columns() % kKeySize) {
        return refuse("the heads are not multiples of 32 that add up to a multiple of 128");
    }
    return {{args.channels() / kKeySize, ceil_div(args.steps(), ConvolveArgs::kChunk), args.sequences}, kKeySize};
}

Grid configure(ScanArgs & args, const Device &) {
    return {{args.columns() / ScanArgs::kColumns, args.sequences}, kColumnThreads * ScanArgs::kColumns};
}

Grid configure(FoldArgs & args, const Device &) {
    return {{args.groups, args.chunks(), args.sequences}, FoldArgs::kThreads};
}

Grid configure(ChunkScanArgs & args, const Device & device) {
    if (device.shared_bytes < ChunkScanArgs::kRoom) {
        return refuse("a few chunks' keys do not fit in shared memory");
    }
    return {{args.columns() / ChunkScanArgs::kColumns, args.sequences}, 32 * ChunkScanArgs::kWarps};
}

} // namespace flashrt::recurrent
