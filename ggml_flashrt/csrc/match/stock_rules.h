// What stock's CUDA backend fuses, where that decides what a window may take.
#pragma once

#include "match/walk.h"

namespace flashrt {

// The last node that stock's vector kernel takes with the site's first, if that is a gate or an up projection. The
// overlay is not offered those nodes. Otherwise the first node.
int end_of_stock_glu(Site site);

} // namespace flashrt
