// The router stage of moeffn: norm, logits, and the choice of experts.
#pragma once

#include "match/parts.h"

namespace flashrt {

struct RouterPart {
    NormPart norm; // of the experts' input
    Router router;
    Gating gating;
    Tensor ids, weights;
    bool constant;
};
std::optional<RouterPart> take_router(Walk & walk);

} // namespace flashrt
