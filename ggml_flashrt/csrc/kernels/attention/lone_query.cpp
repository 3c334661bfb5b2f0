#include "kernels/attention/lone_query.h"

namespace flashrt::attention {

static_assert(16 * LoneJoinArgs::kSlicePieces * LoneQueryArgs::kMostSplits <= kSharedBytes, "the join must fit too");

Grid configure(LoneQueryArgs & args, const Device & device) {
    const int splits = args.splitting.count;
    if (const char * reason = cache_refusal(args, device)) {
        return refuse(reason);
    }
    if (!args.splitting.form || splits > LoneQueryArgs::kMostSplits) {
        return refuse("stock splits this attention in a way that no kernel of ours does");
    }
    const Splitting::Form form = args.splitting.form;
    const bool vector = args.splitting.is_vector();
    args.takes_turns = LoneQueryArgs::room(form, args.head_size) > device.shared_bytes;
    if (args.head_size > 256 && (vector || (args.takes_turns && device.tuning.cluster_blocks))) {
        return refuse("a tile of the cache does not fit in shared memory");
    }
    if (form == Splitting::mma_f32 && !args.is_plain()) {
        return refuse("only plain heads are summed in F32");
    }
    const int most_heads = form == Splitting::vector_quants ? LoneQueryArgs::most_quant_heads(args.head_size)
                           : args.is_plain()                ? LoneQueryArgs::kMostVectorHeads
                                                            : 2;
    args.ratio = args.heads / args.kv_heads;
    args.clustered = splits > 1 && splits <= device.tuning.cluster_blocks; // a lone block may not send to itself
    args.streams = args.cells >= device.tuning.long_cells;
    // The vector form has as few heads in a block as give each block an SM.
    args.group_heads = vector ? 1 : Splitting::kMmaHeads;
    while (args.group_heads < most_heads && args.group_heads < args.ratio &&
           splits * args.kv_heads * ceil_div(args.ratio, args.group_heads) > device.sm_count) {
        args.group_heads *= 2;
    }
    return {{splits, ceil_div(args.ratio, args.group_heads), args.kv_heads},
            32 * (vector ? LoneQueryArgs::kVectorWarps : LoneQueryArgs::kMmaWarps),
            0,
            args.clustered};
}

Grid configure(LongQuantsArgs & args, const Device & device) {
    if (const Grid whole = configure(static_cast<LoneQueryArgs &>(args), device); whole.refusal) {
        return whole;
    }
    // Narrow heads are quickly finished, so this kernel and its join win sooner.
    const bool is_long = args.head_size > 128 ? args.streams : args.cells >= device.tuning.long_cells / 4;
    if (args.splitting.form != Splitting::vector_quants || !is_long || args.ratio <= 2 ||
        device.shared_bytes < LongQuantsArgs::kRoom) {
        return refuse("the cache is short or not quantized, or few heads share it");
    }
    args.clustered = false;
    args.group_heads = ceil_div(args.ratio, ceil_div(args.ratio, LongQuantsArgs::kHeads));
    return {{4 * args.splitting.count, ceil_div(args.ratio, args.group_heads), args.kv_heads},
            LongQuantsArgs::kThreads};
}

Grid configure(LoneJoinArgs & args, const Device &) {
    return {{args.head_size / 32, args.heads},
            LoneJoinArgs::threads(args.in_quarters),
            size_t(16) * LoneJoinArgs::kSlicePieces * args.splitting.count};
}

} // namespace flashrt::attention
