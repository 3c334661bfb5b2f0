// One matrix, or the chosen experts of one.
#include "reference/steps.h"

namespace flashrt::reference {

TokenCheck prepare_token(const Memory & memory, const ProjectionPlan & plan, int token) {
    struct Pair {
        int expert;
        size_t in_row, out_row;
        Row x, residual;
    };
    std::vector<Pair> pairs;
    for (int expert : given_experts(memory, plan.given, token)) {
        const size_t out_row = size_t(token) * plan.given.slots + pairs.size();
        const size_t in_row = plan.row_per_slot ? out_row : token;
        pairs.push_back({expert, in_row, out_row, memory.row(plan.x, in_row, plan.matrix.width),
                         memory.row(plan.merge.residual, out_row, plan.matrix.rows)});
    }
    return [plan, pairs](Inspection & inspection) {
        const Trace & trace = inspection.trace;
        Report & report = inspection.report;
        for (const Pair & pair : pairs) {
            const Row in = check_rounding(inspection, "rounding", pair.x, trace.input.staged, pair.in_row);
            check_product(inspection, report("product"), plan.matrix, pair.expert, in, plan.merge, pair.out_row,
                          pair.residual);
        }
    };
}

} // namespace flashrt::reference
