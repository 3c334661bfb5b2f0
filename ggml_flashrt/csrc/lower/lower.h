// Turns a plan into kernel launches. It launches nothing, so matching asks the same code whether a plan fits.
#pragma once

#include <vector>

#include "core/carver.h"
#include "kernels/attention/lone_query.h"
#include "kernels/matmul/exact.h"
#include "kernels/matmul/fp8.h"
#include "kernels/matmul/narrow.h"
#include "kernels/matmul/slim.h"
#include "kernels/matmul/staged.h"
#include "kernels/matmul/tiled.h"
#include "kernels/matvec/matvec.h"
#include "kernels/moe/ffn.h"
#include "kernels/recurrent/recurrent.h"
#include "kernels/rows/heads.h"
#include "kernels/rows/program.h"
#include "kernels/tiles/tiles.h"
#include "plan/plans.h"
#include "plan/trace.h"

namespace flashrt {

// The arguments of every kernel. Each type has a `configure` and a `launch`.
using KernelArgs =
    std::variant<one_token::PrepareArgs, one_token::MatvecArgs, one_token::RouterArgs, one_token::GluArgs,
                 one_token::DownArgs, tiles::MatvecArgs, tiles::GluArgs, tiles::DownArgs, ZeroArgs, batched::LogitsArgs,
                 batched::StageArgs, batched::NarrowArgs, batched::WideArgs, batched::TiledArgs, batched::CombineArgs,
                 exact::QuantizeArgs, exact::MatmulArgs, fp8::CopyArgs, fp8::MatmulArgs, ExactHeadsArgs,
                 BatchedHeadsArgs, attention::LoneQueryArgs, attention::LongQuantsArgs, attention::LoneJoinArgs,
                 attention::SplitArgs, attention::QueriesArgs, attention::JoinArgs, attention::UnmaskedArgs,
                 attention::ListArgs, attention::PrefillArgs, attention::WidePrefillArgs, attention::ExactPrefillArgs,
                 ProgramArgs, recurrent::SaveArgs, recurrent::ShortArgs, recurrent::ConvolveArgs, recurrent::ScanArgs,
                 recurrent::FoldArgs, recurrent::ChunkScanArgs, batched::SlimArgs, batched::LibraryArgs,
                 batched::FinishArgs, batched::Staged<ProgramArgs>, batched::Staged<attention::JoinArgs>,
                 batched::Staged<attention::UnmaskedArgs>, batched::Staged<batched::CombineArgs>,
                 batched::Staged<batched::FinishArgs>>;

struct Step {
    Grid grid;
    KernelArgs args;
};

struct Lowering {
    const Device & device;
    Level level;
    Carver scratch;
    bool traced = false; // batched windows keep their intermediate values, and `trace` says where

    std::vector<Step> steps;
    Trace trace;
    const char * refusal = nullptr;              // why the plan cannot run; the steps are of no use then
    size_t previous_window = 0, this_window = 0; // their first steps
    bool staged_early = false;                   // a step of the previous window stages this one's input
    bool in_order = false;                       // this window's rows are staged in their own order

    // Returns the arguments as they were configured.
    template <typename Args>
    Args add(Args args) {
        const Grid grid = configure(args, device);
        refuse(grid.refusal);
        steps.push_back({grid, args});
        return args;
    }

    // Adds all of these kernels if they can run, and otherwise none.
    template <typename... Args>
    bool try_add(Args... args) {
        const bool run = (!configure(args, device).refusal && ...);
        if (run) {
            (add(args), ...);
        }
        return run;
    }

    // Whether products take the kernels for one token.
    bool is_lone(int tokens) const { return tokens == 1 && level != Level::invariant; }

    void refuse(const char * reason) { refusal = refusal ? refusal : reason; }
};

Lowering lower(const Plan & plan, Level level, const Device & device, Carver scratch = Carver(), bool traced = false);

// Adds the window that follows in the graph. Its scratch comes after what is taken.
void lower_next(Lowering & to, const Plan & plan, Level level);

// Whether the last window has a kernel that could stage the input of one after it.
bool may_stage_for_next(const Lowering & to);

// Why no kernel takes these weights in a batch of this size, or null. Matchers ask as they go, so that such a product
// ends a window and does not spoil it.
const char * product_refusal(const Weights & weights, int tokens, Level level, const Device & device);

// The same for the cache that attention reads, and for one that is stored to.
const char * cache_refusal(const AttentionPlan & plan, const Device & device);
bool stores_to(CacheType type);

} // namespace flashrt
