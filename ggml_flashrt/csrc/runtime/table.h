// The window table. A row gives a window its switch, its statistics and its catalog entry.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/switches.h"
#include "match/matchers.h"
#include "runtime/off_list.h"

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
    const char * left_to_stock = nullptr; // why stock runs all of these nodes, and no smaller window takes any
    bool may_stage = false;               // for the next window
    bool overlaps = true;                 // its launches may start before those ahead of them end
};

// The table, less what the environment switches off.
class Matcher {
public:
    using Declined = std::function<void(const Window &, const char * reason)>;

    // `gpu` is CUDA's number for the device.
    Matcher(const Switches & switches, int gpu);

    std::optional<Match> find(Site site, const Declined & declined) const;

    // The attention that follows a qkv window, where the two run as one. Its plan does the work of both.
    std::optional<Match> find_sequel(Site site, const Match & match) const;

    // The match, and the windows after it for as long as each stages the input of the next.
    std::vector<Match> find_chain(Site site, const Match & match) const;

private:
    void weigh_against_stock(const Site & site, Match & match) const;

    OffList off_;
    std::vector<bool> enabled_;
    int most_attention_sequences_, least_fp8_tokens_;
    bool invariant_, over_fp4_, fp8_ = false;
};

} // namespace flashrt
