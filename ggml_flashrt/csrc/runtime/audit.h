// Checks windows while they run, when FRT_B_HREF or FRT_ATTNDEC_CHECK asks for it.
#pragma once

#include "runtime/flashrt.h"
#include "runtime/launcher.h"
#include "runtime/table.h"

namespace flashrt {

class Audit {
public:
    Audit(const flashrt_host & host, Launcher & launcher);

    bool checks_attention() const { return attention_period_ > 0; }
    bool checks_any() const { return reference_ || checks_attention(); }

    // Runs the match, which starts at node `first`. False as for the launcher.
    bool run(const Queue & queue, const Match & match, Tensor first);

private:
    bool wants_reference(const Match & match) const;
    bool can_read(const Queue & queue);
    bool run_against_reference(const Queue & queue, const Match & match, Tensor first);

    flashrt_host host_;
    Launcher & launcher_;
    bool reference_;
    int attention_period_; // 0 or less: never
    bool attention_vector_;
    std::vector<int> checked_calls_; // for each row of the table
    long attention_calls_ = 0;
    bool said_capturing_ = false;
};

} // namespace flashrt
