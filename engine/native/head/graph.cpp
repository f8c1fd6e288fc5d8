#include "graph.h"

#include "../counter_fields.h"
#include "ggml-impl.h"
#include "llama-graph.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <vector>

namespace expertd {
namespace {

// Buffers are reserved with made-up batches, and llama.cpp gives even a prompt's chunk a few outputs.
bool only_fills_cells(const llm_graph_params & params) {
    const bool is_made_up = params.ubatch.data->batch_idxs.empty();
    return params.n_outputs == 0 || (is_made_up && params.ubatch.n_tokens > std::max<uint32_t>(2 * max_cached_batch, params.n_outputs));
}

// Into memory that outlives the graph.
bool stores(const ggml_tensor * node) { return node->view_src && node->view_src->buffer && !ggml_op_is_empty(node->op); }

// llama.cpp fills each input whether it is read or not, but for a mask that has no memory.
bool is_filled(const ggml_tensor * leaf) { return leaf->flags & GGML_TENSOR_FLAG_INPUT && std::strcmp(leaf->name, "attn_inp_kq_mask") != 0; }

} // namespace

void prune_head_graph(const llm_graph_params & params, ggml_cgraph * graph) {
    if (params.gtype != LLM_GRAPH_TYPE_DECODER_MTP || !only_fills_cells(params)) {
        return;
    }
    std::unordered_set<const ggml_tensor *> needed;
    for (int i = graph->n_nodes; i-- > 0;) {
        if (const ggml_tensor * node = graph->nodes[i]; stores(node) || needed.count(node)) {
            needed.insert(node);
            needed.insert(std::begin(node->src), std::end(node->src));
        }
    }
    if (needed.empty()) { // it has no cells of its own, and reads no prompt
        return;
    }
    const auto is_unread = [&](const ggml_tensor * tensor) { return !needed.count(tensor); };

    // Unread inputs become nodes that do nothing. ggml would not notice that a leaf had outgrown its place in the buffer.
    std::vector<ggml_tensor *> nodes;
    std::copy_if(graph->leafs, graph->leafs + graph->n_leafs, std::back_inserter(nodes), [&](auto * leaf) { return is_unread(leaf) && is_filled(leaf); });
    std::remove_copy_if(graph->nodes, graph->nodes + graph->n_nodes, std::back_inserter(nodes), is_unread);
    graph->n_nodes = std::copy(nodes.begin(), nodes.end(), graph->nodes) - graph->nodes;
    graph->n_leafs = std::remove_if(graph->leafs, graph->leafs + graph->n_leafs, is_unread) - graph->leafs;
}

} // namespace expertd
