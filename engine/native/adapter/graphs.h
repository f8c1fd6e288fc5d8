// llama.cpp keeps one graph. Drafts and streams change a batch's size all the time, and each change would build and
// split a graph again, and make CUDA capture it again.
#pragma once

#include "ggml-cpp.h"
#include "llama-graph.h"

#include <array>
#include <optional>

struct llama_context;

namespace expertd {

// The graphs of a context's recent small batches. All of them lie in the same compute buffers.
class recent_graphs {
  public:
    // Makes the context's graph the one that last ran a batch of this shape. llama.cpp then checks that it still fits.
    void recall(llama_context &, const llama_ubatch &);

  private:
    using shape = std::array<uint32_t, 3>; // tokens, sequences, outputs

    struct graph {
        shape                  batch{};
        size_t                 buffer_bytes = 0; // buffers that have grown since are somewhere else
        llm_graph_result_ptr   nodes;
        ggml_backend_sched_ptr splits;
    };

    graph take(llama_context &, shape);

    std::optional<shape> current_; // none for a batch whose graph is not kept
    std::vector<graph>   others_;  // least recently used first
};

} // namespace expertd
