// GGML_FLASHRT_OFF: what is slower than stock for a range of tokens, on one GPU or on all.
#pragma once

#include <string>
#include <vector>

namespace flashrt {

class OffList {
public:
    static constexpr const char * kAll = "all"; // every window
    static constexpr const char * kOverlap = "overlap";

    // `text` has entries NAME[:FIRST-[LAST]][@GPU] between commas. One that is not understood is reported and ignored.
    OffList(const std::string & text, const std::vector<std::string> & windows, int gpu);

    bool empty() const { return entries_.empty(); }
    bool has(const std::string & name, int tokens) const;

private:
    struct Entry {
        std::string name;
        int first, last;
    };

    std::vector<Entry> entries_;
};

} // namespace flashrt
