// The window table. A row gives a window its switch, its statistics and its catalog entry.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/switches.h"
#include "match/matchers.h"

namespace flashrt {

constexpr const char * kLevelNames[] = {"exact", "reordered", "approximate"};

// An opt-in window is off until its own switch, FRT_ and its name, turns it on. FRT_FP8 serves all f_ windows.
struct Window {
    std::string name;
    Level level;
    int version; // raised when the nodes it covers or its results change
    int least_tokens, most_tokens;
    bool (*match)(Walk &, Plan &); // null for a stage: an optional part of the window in the row above
    std::string summary;
    bool fp8, opt_in;
};

// With the tuning that the switches replace.
Device tuned(Device device, const Switches & switches);

// Wide windows first, since the first match wins.
const std::vector<Window> & window_table();

struct Match {
    size_t window; // row in the table
    bool staged;   // the next row, its stage, fired too
    int last;      // node
    Plan plan;
    Level level;
};

// The table, less what the environment switches off.
class Matcher {
public:
    using Declined = std::function<void(const Window &, const char * reason)>;

    explicit Matcher(const Switches & switches);

    std::optional<Match> find(Site site, const Declined & declined) const;

    // The attention that follows a qkv window, where the two run as one. Its plan does the work of both.
    std::optional<Match> find_sequel(Site site, const Match & match) const;

private:
    std::vector<bool> enabled_;
    int most_attention_sequences_, least_fp8_tokens_;
    bool invariant_, fp8_ = false;
};

} // namespace flashrt
