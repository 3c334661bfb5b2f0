// Each matcher starts at the site's first node. On success the walk ends at the window's last node.
#pragma once

#include "match/walk.h"
#include "plan/plans.h"

namespace flashrt {

bool match_matvec(Walk & walk, Plan & plan);
bool match_matvec_id(Walk & walk, Plan & plan);
bool match_oproj(Walk & walk, Plan & plan);
bool match_qkv(Walk & walk, Plan & plan);
bool match_lmhead(Walk & walk, Plan & plan);
bool match_heads(Walk & walk, Plan & plan);
bool match_denseffn(Walk & walk, Plan & plan);
bool match_moeffn(Walk & walk, Plan & plan);
bool match_attention(Walk & walk, Plan & plan);
bool match_recurrent(Walk & walk, Plan & plan);
bool match_rows(Walk & walk, Plan & plan);

} // namespace flashrt
