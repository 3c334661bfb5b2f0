// What follows a projection head by head: norm, RoPE, a rotation and the KV store.
#pragma once

#include <vector>

#include "match/walk.h"
#include "plan/heads.h"

namespace flashrt {

// A projection and the nodes taken after it so far.
struct Lane {
    Tensor out;
    int rows;
    HeadOps ops;
    bool constant;
    std::vector<Tensor> inputs; // read by the kernel that writes `out`
    int source = 0;             // among the window's products
};

// Offers the next node to each lane, and then to each product again, as where K also serves as V.
bool extend_lanes(Walk & walk, std::vector<Lane> & lanes, std::vector<Lane> products, int tokens);

// A lane's own head size. Any split into whole rotations and blocks serves one that has no heads.
int head_size_of(const Lane & lane);

} // namespace flashrt
