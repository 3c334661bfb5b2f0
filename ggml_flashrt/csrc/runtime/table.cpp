#include "runtime/table.h"

#include <algorithm>
#include <climits>

namespace flashrt {

const std::vector<Window> & window_table() {
    constexpr Level exact = Level::exact, reordered = Level::reordered, approximate = Level::approximate;
    constexpr int any = 65535; // a grid's limit
    // clang-format off
    static const std::vector<Window> table = {
        {"moeffn",      exact,     1, 1, 1,   match_moeffn,    "routed and shared experts, amax rescale, weighted sum, residual"},
        {"router",      exact,     1, 1, 1,   nullptr,         "norm, router logits and top-k"},
        {"denseffn",    exact,     1, 1, 1,   match_denseffn,  "norm, gate, up, SwiGLU, down, residual"},
        {"lmhead",      exact,     1, 1, 1,   match_lmhead,    "final norm and the LM head"},
        {"qkv",         exact,     1, 1, 1,   match_qkv,       "norm and the Q, K and V projections"},
        {"qkrope",      exact,     1, 1, 1,   nullptr,         "Q/K norm, RoPE and the KV store"},
        {"attndec",     approximate, 1, 1, 1, match_attention, "attention for one token, always summed in F32"},
        {"attn",        exact,     1, 1, 1,   match_attention, "attention for one token, split as stock splits it"},
        {"oproj",       exact,     1, 1, 1,   match_oproj,     "a projection and its residual"},
        {"matvec",      exact,     1, 1, 1,   match_matvec,    "any NVFP4 MUL_MAT, with scale and bias"},
        {"matvec_id",   exact,     1, 1, 1,   match_matvec_id, "any NVFP4 MUL_MAT_ID, with scale and bias"},

        {"f_denseffn",  approximate, 1, 2, any, match_denseffn,  "norm, gate, up, SwiGLU, down, residual, in FP8"},
        {"f_qkv",       approximate, 1, 2, any, match_qkv,       "norm and the Q, K and V projections, in FP8"},
        {"f_qkrope",    approximate, 1, 2, any, nullptr,         "Q/K norm, RoPE and the KV store"},
        {"f_oproj",     approximate, 1, 2, any, match_oproj,     "a projection in FP8 and its residual"},
        {"f_matmul",    approximate, 1, 2, any, match_matvec,    "a calibrated MUL_MAT in FP8, with scale and bias"},

        {"b_moeffn",    reordered, 1, 2, 128, match_moeffn,    "routed and shared experts, amax rescale, weighted sum, residual"},
        {"b_router",    reordered, 1, 2, 128, nullptr,         "norm, router logits and top-k"},
        {"b_denseffn",  reordered, 1, 2, 128, match_denseffn,  "norm, gate, up, SwiGLU, down, residual"},
        {"b_lmhead",    reordered, 1, 2, 128, match_lmhead,    "final norm and the LM head"},
        {"b_qkv",       reordered, 1, 2, 128, match_qkv,       "norm and the Q, K and V projections"},
        {"b_qkrope",    reordered, 1, 2, 128, nullptr,         "Q/K norm, RoPE and the KV store"},
        {"b_oproj",     reordered, 1, 2, 128, match_oproj,     "a projection and its residual"},
        {"b_matmul",    reordered, 1, 2, 128, match_matvec,    "any NVFP4 MUL_MAT, with scale and bias"},
        {"b_matmul_id", reordered, 1, 2, 128, match_matvec_id, "any NVFP4 MUL_MAT_ID, with scale and bias"},
        {"b_attn",      reordered, 1, 2, 128, match_attention, "decode attention over sequences"},

        {"p_moeffn",    reordered, 1, 129, any, match_moeffn,    "routed and shared experts, amax rescale, weighted sum, residual"},
        {"p_router",    reordered, 1, 129, any, nullptr,         "norm, router logits and top-k"},
        {"p_denseffn",  reordered, 1, 129, any, match_denseffn,  "norm, gate, up, SwiGLU, down, residual"},
        {"p_lmhead",    reordered, 1, 129, any, match_lmhead,    "final norm and the LM head"},
        {"p_qkv",       reordered, 1, 129, any, match_qkv,       "norm and the Q, K and V projections"},
        {"p_qkrope",    reordered, 1, 129, any, nullptr,         "Q/K norm, RoPE and the KV store"},
        {"p_oproj",     reordered, 1, 129, any, match_oproj,     "a projection and its residual"},
        {"p_matmul",    reordered, 1, 129, any, match_matvec,    "any NVFP4 MUL_MAT, with scale and bias"},
        {"p_matmul_id", reordered, 1, 129, any, match_matvec_id, "any NVFP4 MUL_MAT_ID, with scale and bias"},
        {"p_attn",      reordered, 1, 129, any, match_attention, "prefill attention over the cells that the mask shows"},

        {"x_moeffn",    exact,     1, 129, any, match_moeffn,    "sorting, routed experts, amax rescale, weighted sum"},
        {"x_qkrope",    exact,     1, 129, any, match_heads,     "Q/K norm and RoPE of one projection"},
        {"x_attn",      exact,     1, 129, any, match_attention, "prefill attention over the tiles that the mask shows"},
    };
    // clang-format on
    return table;
}

Matcher::Matcher(const Switches & switches)
    : most_attention_sequences_(switches.most_attention_sequences), least_fp8_tokens_(switches.least_fp8_tokens) {
    for (const Window & window : window_table()) {
        std::string name = window.name;
        std::transform(name.begin(), name.end(), name.begin(), ::toupper);
        const bool allowed = window.level == Level::exact ||
                             (!switches.no_batched && (window.level == Level::reordered ||
                                                       switch_on(window.is_fp8() ? "FRT_FP8" : "FRT_" + name)));
        enabled_.push_back(allowed && !switches.disable && !switch_on("GGML_FLASHRT_NO_" + name));
        fp8_ |= window.is_fp8() && window.match && enabled_.back();
    }
}

static bool has_stage(const Plan & plan) {
    const auto * normed = std::get_if<NormedPlan>(&plan);
    const auto * ffn = std::get_if<FfnPlan>(&plan);
    return (normed && normed->has_heads) || (ffn && ffn->router.data);
}

std::optional<Match> Matcher::find(Site site, const Declined & declined) const {
    const std::vector<Window> & table = window_table();
    site.most_attention_sequences = most_attention_sequences_;
    site.least_fp8_tokens = fp8_ ? least_fp8_tokens_ : INT_MAX;
    for (size_t row = 0; row < table.size(); ++row) {
        const Window & window = table[row];
        if (!window.match || !enabled_[row]) {
            continue;
        }
        site.least_tokens = window.least_tokens;
        site.most_tokens = window.most_tokens;
        site.exact = window.level == Level::exact;
        site.fp8 = window.is_fp8();
        site.with_stage = row + 1 < table.size() && !table[row + 1].match && enabled_[row + 1];
        site.reason = nullptr;
        Walk walk(site);
        Plan plan;
        if (window.match(walk, plan)) {
            return Match{row, has_stage(plan), walk.last(), plan};
        }
        if (site.reason) {
            declined(window, site.reason);
        }
    }
    return {};
}

std::optional<Sequel> Matcher::find_sequel(Site site, const Match & match) const {
    const auto * normed = std::get_if<NormedPlan>(&match.plan);
    site.first = match.last + 1;
    Tensor node =
        normed && normed->tokens == 1 && normed->has_heads ? Walk(site).peek(GGML_OP_FLASH_ATTN_EXT) : nullptr;
    const auto next = node ? find(site, [](const Window &, const char *) {}) : std::nullopt;
    const auto joined = next && token_count(next->plan) == 1
                            ? join_heads(*normed, std::get<AttentionArgs>(next->plan), node)
                            : std::nullopt;
    return joined ? std::optional<Sequel>({*next, *joined}) : std::nullopt;
}

} // namespace flashrt
