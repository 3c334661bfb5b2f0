// Which tokens and output channels the reference looks at.
#pragma once

#include <random>
#include <set>

#include "reference/memory.h"

namespace flashrt::reference {

// Every sample is ascending, and has the first and the last index. The others vary from draw to draw.
class Sampler {
public:
    explicit Sampler(unsigned seed) : random_(seed) {}

    Indices tokens(int count) { return draw(count, 8, 1); }

    // Runs of 16 neighbours, so that every row of a tensor-core tile has its turn.
    Indices channels(int count) { return draw(count, 6, 16); }

private:
    Indices draw(int count, int runs, int length) {
        std::set<int> chosen;
        const auto add = [&](int first) {
            for (int i = std::max(first, 0); i < std::min(first + length, count); ++i) {
                chosen.insert(i);
            }
        };
        add(0);
        add(count - length);
        while (int(chosen.size()) < std::min(count, runs * length)) {
            add(random_() % count / length * length);
        }
        return {chosen.begin(), chosen.end()};
    }

    std::mt19937 random_;
};

} // namespace flashrt::reference
