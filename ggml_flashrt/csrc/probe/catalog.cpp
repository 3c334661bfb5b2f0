#include <nlohmann/json.hpp>

#include "probe/probe.h"
#include "runtime/table.h"

// The window table as a JSON list.
PROBE_API const char * frt_window_table() {
    static const std::string text = [] {
        nlohmann::json rows = nlohmann::json::array();
        for (const flashrt::Window & window : flashrt::window_table()) {
            rows.push_back({{"name", window.name},
                            {"level", flashrt::kLevelNames[int(window.level)]},
                            {"version", window.version},
                            {"least_tokens", window.least_tokens},
                            {"most_tokens", window.most_tokens},
                            {"stage", !window.match},
                            {"summary", window.summary}});
        }
        return rows.dump();
    }();
    return text.c_str();
}
