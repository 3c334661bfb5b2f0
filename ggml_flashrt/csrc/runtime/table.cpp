#include "runtime/table.h"

#include <algorithm>
#include <climits>

#include "ggml-impl.h"
#include "lower/lower.h"
#include "match/join_heads.h"
#include "match/stock_rules.h"

namespace flashrt {
namespace {

enum Families {
    lone = 1,
    in_fp8 = 2,
    batch = 4,
    prefill = 8,
    exact_prefill = 16,
    any_size = 32,
    usual = lone | batch | prefill
};

struct Family {
    Families bit;
    const char * prefix;
    Level level;
    int least_tokens, most_tokens;
};

constexpr int kAnyTokens = 65535; // a grid's limit
constexpr Family kFamilies[] = {
    {lone, "", Level::exact, 1, 1},
    {in_fp8, "f_", Level::approximate, 2, kAnyTokens},
    {batch, "b_", Level::reordered, 2, batched::kMostNarrowTokens},
    {prefill, "p_", Level::reordered, batched::kMostNarrowTokens + 1, kAnyTokens},
    {exact_prefill, "x_", Level::exact, batched::kMostNarrowTokens + 1, kAnyTokens},
    {any_size, "", Level::exact, 1, kAnyTokens},
};

// A pattern with no matcher is a stage of the one above it.
struct Pattern {
    const char * name;
    bool (*match)(Walk &, Plan &);
    int families, version;
    const char * summary;
    const char * batched_name = name;
    bool approximate = false;
};

// clang-format off
constexpr Pattern kPatterns[] = {
    {"recurrent", match_recurrent, usual,                 1, "a gated delta net or Mamba-2, with its state in place"},
    {"moeffn",    match_moeffn,    usual | exact_prefill, 3, "routed and shared experts, amax rescale, weighted sum, residual"},
    {"router",    nullptr,         usual,                 2, "norm, router logits and top-k"},
    {"denseffn",  match_denseffn,  usual | in_fp8,        3, "norm, gate, up, activation, down, residual"},
    {"lmhead",    match_lmhead,    usual,                 3, "final norm and the LM head"},
    {"qkv",       match_qkv,       usual | in_fp8,        3, "norm and the Q, K and V projections"},
    {"qkrope",    nullptr,         usual | in_fp8,        2, "head norms, RoPE, rotations and the KV store"},
    {"qkrope",    match_heads,     exact_prefill,         2, "Q/K norm and RoPE of one projection"},
    {"attndec",   match_attention, lone,                  1, "attention, always summed in F32", nullptr, true},
    {"attn",      match_attention, usual | exact_prefill, 3, "attention over the cells that the mask shows"},
    {"oproj",     match_oproj,     usual | in_fp8,        3, "a projection and its residual"},
    {"matvec",    match_matvec,    usual | in_fp8,        3, "any MUL_MAT, with scale and bias", "matmul"},
    {"matvec_id", match_matvec_id, usual,                 2, "any MUL_MAT_ID, with scale and bias", "matmul_id"},
    {"rows",      match_rows,      any_size,              1, "any run of small row-wise nodes, in one launch"},
};
// clang-format on

} // namespace

const std::vector<Window> & window_table() {
    static const std::vector<Window> table = [] {
        std::vector<Window> rows;
        for (const Family & family : kFamilies) {
            for (const Pattern & pattern : kPatterns) {
                if (pattern.families & family.bit) {
                    const bool fp8 = family.bit == in_fp8;
                    rows.push_back(
                        {family.prefix + std::string(family.most_tokens > 1 ? pattern.batched_name : pattern.name),
                         pattern.approximate ? Level::approximate : family.level, pattern.version, family.least_tokens,
                         family.most_tokens, pattern.match,
                         pattern.summary + std::string(fp8 && pattern.match ? ", in FP8" : ""), fp8,
                         fp8 || pattern.approximate});
                }
            }
        }
        return rows;
    }();
    return table;
}

Device tuned(Device device, const Switches & switches) {
    if (switches.most_bf16_tokens > 0) {
        device.tuning.most_bf16_tokens = switches.most_bf16_tokens;
    }
    device.mma_prefill = switches.mma_prefill;
    return device;
}

static std::vector<std::string> names_without_stages() {
    std::vector<std::string> names;
    for (const Window & window : window_table()) {
        if (window.match) {
            names.push_back(window.name);
        }
    }
    return names;
}

Matcher::Matcher(const Switches & switches, int gpu)
    : off_(switches.off, names_without_stages(), gpu), most_attention_sequences_(switches.most_attention_sequences),
      least_fp8_tokens_(switches.least_fp8_tokens), invariant_(switches.invariant), over_fp4_(switches.over_fp4) {
    for (const Window & window : window_table()) {
        std::string name = window.name;
        std::transform(name.begin(), name.end(), name.begin(), ::toupper);
        const bool allowed = (window.level == Level::exact || !switches.no_batched) &&
                             !(invariant_ && (window.most_tokens == 1 || window.fp8)) &&
                             (!window.opt_in || switch_on(window.fp8 ? "FRT_FP8" : "FRT_" + name));
        enabled_.push_back(allowed && !switches.disable && !switch_on("GGML_FLASHRT_NO_" + name));
        fp8_ |= window.fp8 && window.match && enabled_.back();
    }
}

static bool has_stage(const Plan & plan) {
    const auto * normed = std::get_if<NormedPlan>(&plan);
    const auto * ffn = std::get_if<FfnPlan>(&plan);
    return (normed && normed->has_heads) || (ffn && ffn->router.weights.data);
}

// A row program does not tell its tokens apart, so it counts as having those of the next product, or else the last.
static int tokens_at(const Site & site, const Plan & plan) {
    int tokens = token_count(plan);
    for (int index = 0; std::holds_alternative<RowsPlan>(plan) && index < site.graph->n_nodes; ++index) {
        Tensor node = site.graph->nodes[index];
        if (is_product(node) && !is_idle(node) && !is_rotation(node) && node->src[0]->op == GGML_OP_NONE) {
            tokens = tokens_of(node);
            if (index > site.first) {
                break;
            }
        }
    }
    return tokens;
}

// Speed never takes away a level of numerics that the user has opted into.
void Matcher::weigh_against_stock(const Site & site, Match & match) const {
    const Window & window = window_table()[match.window];
    const int tokens = off_.empty() ? token_count(match.plan) : tokens_at(site, match.plan);
    match.overlaps = !off_.has(OffList::kOverlap, tokens);
    if (window.opt_in || (invariant_ && !batched::is_wide(tokens))) {
        return;
    }
    if (off_.has(window.name, tokens) || off_.has(OffList::kAll, tokens)) {
        match.left_to_stock = "GGML_FLASHRT_OFF has it for this many tokens";
    }
    for (int index = site.first; index <= match.last && !over_fp4_; ++index) {
        if (stock_has_native_fp4(site.graph->nodes[index], site.device)) {
            match.left_to_stock = "stock has native FP4 here, and GGML_FLASHRT_OVER_FP4 is not set";
        }
    }
}

std::optional<Match> Matcher::find(Site site, const Declined & declined) const {
    const std::vector<Window> & table = window_table();
    site.most_attention_sequences = most_attention_sequences_;
    site.least_fp8_tokens = fp8_ ? least_fp8_tokens_ : INT_MAX;
    site.product_refusal = product_refusal;
    site.cache_refusal = cache_refusal;
    site.stores_to = stores_to;
    const bool looks_ahead = bool(site.starts_window);
    site.starts_window = [&](int index) {
        Site later = site;
        later.first = index;
        return find(later, [](const Window &, const char *) {}).has_value();
    };
    for (size_t row = 0; row < table.size(); ++row) {
        const Window & window = table[row];
        if (!window.match || !enabled_[row] || (looks_ahead && window.match == match_rows)) {
            continue;
        }
        const bool invariant = invariant_ && window.most_tokens == batched::kMostNarrowTokens;
        site.least_tokens = invariant ? 1 : window.least_tokens;
        site.most_tokens = window.most_tokens;
        site.level = invariant ? Level::invariant : window.level;
        site.fp8 = window.fp8;
        site.with_stage = row + 1 < table.size() && !table[row + 1].match && enabled_[row + 1];
        site.reason = nullptr;
        Walk walk(site);
        Plan plan;
        const auto lowered =
            window.match(walk, plan) ? std::optional(lower(plan, site.level, site.device)) : std::nullopt;
        if (lowered && !(site.reason = lowered->refusal)) {
            Match match{row, has_stage(plan), walk.last(), plan, site.level};
            match.may_stage = may_stage_for_next(*lowered);
            weigh_against_stock(site, match);
            if (match.left_to_stock) {
                declined(window, match.left_to_stock);
            }
            return match;
        }
        if (site.reason) {
            declined(window, site.reason);
        }
    }
    return {};
}

std::vector<Match> Matcher::find_chain(Site site, const Match & match) const {
    std::vector<Match> chain{match};
    for (Lowering to = lower(match.plan, match.level, site.device); chain.back().may_stage;) {
        ggml_tensor * const * nodes = site.graph->nodes;
        const int end = site.first = chain.back().last + 1;
        site.first = Walk(site).next();
        const bool follows =
            Walk(site).peek() && !(site.forks && std::any_of(nodes + end, nodes + site.first, site.forks));
        const auto next = follows ? find(site, [](const Window &, const char *) {}) : std::nullopt;
        if (!next || next->left_to_stock || next->overlaps != match.overlaps) {
            return chain;
        }
        if (lower_next(to, next->plan, next->level); !to.staged_early) {
            return chain;
        }
        chain.push_back(*next);
    }
    return chain;
}

std::optional<Match> Matcher::find_sequel(Site site, const Match & match) const {
    const auto * normed = std::get_if<NormedPlan>(&match.plan);
    site.first = match.last + 1;
    Tensor node = normed && match.level == Level::exact && normed->tokens == 1 && normed->has_heads
                      ? Walk(site).peek(GGML_OP_FLASH_ATTN_EXT)
                      : nullptr;
    auto next = node ? find(site, [](const Window &, const char *) {}) : std::nullopt;
    const auto joined = next && !next->left_to_stock && token_count(next->plan) == 1
                            ? join_heads(*normed, std::get<AttentionPlan>(next->plan), node)
                            : std::nullopt;
    if (!joined) {
        return {};
    }
    next->plan = *normed;
    std::get<NormedPlan>(next->plan).joined = joined;
    return lower(next->plan, next->level, site.device).refusal ? std::nullopt : next;
}

} // namespace flashrt
