#include "dry_run.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iterator>
#include <string_view>

#include "../backend/graph.h"
#include "../card/settings.h"
#include "routing.h"
#include "script.h"

namespace emulator {
namespace {

char from_logits;  // marks the logits, and what a sampler on the device makes of them

bool is_from_logits(const ggml_tensor * tensor) {
    return (tensor->view_src ? tensor->view_src : tensor)->extra == &from_logits;
}

}  // namespace

bool has_values(const ggml_tensor * tensor) {
    return !settings().times_only() || tensor->type == GGML_TYPE_I32 || ggml_is_scalar(tensor) || is_from_logits(tensor);
}

void dry_run(ggml_backend_t kernels, ggml_cgraph * graph, int index) {
    constexpr std::string_view ROUTER = "ffn_moe_argsort-", LOGITS = "result_output";
    ggml_tensor * node = ggml_graph_node(graph, index);
    const auto any_source = [node](auto holds) {
        return std::any_of(std::begin(node->src), std::end(node->src), [&](const ggml_tensor * each) { return each && holds(each); });
    };
    if (node->name == LOGITS || any_source(is_from_logits)) {
        node->extra = &from_logits;
    }
    if (!has_values(node)) {
        return;
    } else if (node->name == LOGITS) {
        write_logits(node);
    } else if (std::string_view(node->name).substr(0, ROUTER.size()) == ROUTER) {
        routing().choose(node, std::atoi(node->name + ROUTER.size()));
    } else if (any_source(std::not_fn(has_values))) {
        std::memset(node->data, 0, ggml_nbytes(node));
    } else {
        compute_nodes(kernels, graph, index, index + 1);
    }
}

}  // namespace emulator
