#pragma once

struct ggml_cgraph;
struct llm_graph_params;

namespace expertd {

// A head reads every prompt and every checked draft, only to fill its KV cells. llama.cpp builds the whole layer for that.
// This leaves the nodes that the cells come from: no attention, no experts and no logits. Any other graph stays as it is.
void prune_head_graph(const llm_graph_params &, ggml_cgraph *);

} // namespace expertd
