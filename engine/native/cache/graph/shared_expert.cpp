#include "shared_expert.h"

#include "../context/switches.h"
#include "ggml-impl.h"
#include "site.h"

#include <algorithm>
#include <functional>
#include <unordered_set>
#include <vector>

namespace expertd {
namespace {

bool reads_placeholder(const ggml_tensor * node) { return node->src[0] && node->src[0]->flags & caller_copies; }

// The graph has no edge from such a node to the later readers of what it overwrites, so nothing may pass it.
bool writes_in_place(const ggml_tensor * node) { return node->view_src && !ggml_op_is_empty(node->op); }

// `wait` starts a layer's merge. The shared expert is the first run of nodes after it that multiplies, and does not need it.
// It goes before the experts' last product too, which may wait for an upload or for the CPU.
void hoist(ggml_cgraph * graph, ggml_tensor ** wait) {
    const auto &   site  = *static_cast<const lookup_site *>((*wait)->src[0]->extra);
    ggml_tensor ** first = std::find(graph->nodes, wait, site.down), ** last = graph->nodes + graph->n_nodes;
    std::unordered_set<const ggml_tensor *> late(first, wait + 1);
    const auto is_late = [&](const ggml_tensor * node) { return late.count(node) > 0; };

    bool multiplies = false;
    for (ggml_tensor ** node = wait + 1; node < last && !reads_placeholder(*node) && !writes_in_place(*node); ++node) {
        if (std::none_of((*node)->src, (*node)->src + GGML_MAX_SRC, is_late)) {
            multiplies |= (*node)->op == GGML_OP_MUL_MAT;
        } else if (multiplies) {
            std::stable_partition(first, node, std::not_fn(is_late));
            return;
        } else {
            late.insert(*node);
        }
    }
}

} // namespace

void hoist_shared_experts(ggml_cgraph * graph) {
    std::vector<ggml_tensor **> waits;
    for (ggml_tensor ** node = graph->nodes; node < graph->nodes + graph->n_nodes; ++node) {
        if ((*node)->op == GGML_OP_GET_ROWS && reads_placeholder(*node) && enabled("early-shared-expert")) {
            waits.push_back(node);
        }
    }
    for (ggml_tensor ** wait : waits) {
        hoist(graph, wait);
    }
}

} // namespace expertd
