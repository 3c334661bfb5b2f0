#include "runtime/off_list.h"

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstdio>
#include <sstream>
#include <string_view>

namespace flashrt {

static bool take(std::string_view & text, char mark) {
    const bool found = !text.empty() && text.front() == mark;
    text.remove_prefix(found);
    return found;
}

// Leaves `number` as it is if the text does not start with one.
static bool take_number(std::string_view & text, int & number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    const bool found = error == std::errc() && number >= 0;
    text.remove_prefix(found ? end - text.data() : 0);
    return found;
}

OffList::OffList(const std::string & text, const std::vector<std::string> & windows, int gpu) {
    std::istringstream items(text);
    for (std::string item; std::getline(items, item, ',');) {
        Entry entry{item.substr(0, item.find_first_of(":@")), 0, INT_MAX};
        std::string_view rest = std::string_view(item).substr(entry.name.size());
        int its_gpu = gpu;
        bool good =
            entry.name == kAll || entry.name == kOverlap || std::count(windows.begin(), windows.end(), entry.name);
        if (take(rest, ':')) {
            good &= take_number(rest, entry.first) && take(rest, '-');
            take_number(rest, entry.last);
        }
        if (take(rest, '@')) {
            good &= take_number(rest, its_gpu);
        }
        if (!good || !rest.empty() || entry.first > entry.last) {
            std::fprintf(stderr,
                         "flashrt: '%s' in GGML_FLASHRT_OFF is ignored; write NAME[:FIRST-[LAST]][@GPU], with 'all', "
                         "'overlap' or a window that is not a stage\n",
                         item.c_str());
        } else if (its_gpu == gpu) {
            entries_.push_back(entry);
        }
    }
}

bool OffList::has(const std::string & name, int tokens) const {
    return std::any_of(entries_.begin(), entries_.end(), [&](const Entry & entry) {
        return entry.name == name && entry.first <= tokens && tokens <= entry.last;
    });
}

} // namespace flashrt
