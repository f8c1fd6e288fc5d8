#include "graphs.h"

#include "../cache/policy/layout.h"
#include "llama-context.h"

#include <algorithm>
#include <utility>

// Added by the patch. Not in ggml's header, where it would make every backend compile again.
extern "C" void ggml_backend_sched_swap_buffers(ggml_backend_sched_t, ggml_backend_sched_t);

namespace expertd {
namespace {

constexpr size_t most_kept = max_cached_batch; // with the one in use: every length of one stream's draft, and a catching up

size_t buffer_bytes(const llama_context & ctx) {
    size_t bytes = 0;
    for (ggml_backend_t backend : ctx.backend_ptrs) {
        bytes += ggml_backend_sched_get_buffer_size(ctx.sched.get(), backend);
    }
    return bytes;
}

} // namespace

// The graph of that shape, or else an empty one, or else the oldest.
recent_graphs::graph recent_graphs::take(llama_context & ctx, shape wanted) {
    auto found = std::find_if(others_.begin(), others_.end(), [&](const graph & each) { return each.batch == wanted; });
    if (found == others_.end() && others_.size() < most_kept) {
        ggml_backend_sched_ptr serving = std::move(ctx.sched);
        ctx.sched_new(ctx.sched_params_cur);
        return { {}, 0, std::make_unique<llm_graph_result>(ctx.graph_max_nodes()), std::exchange(ctx.sched, std::move(serving)) };
    }
    found       = found == others_.end() ? others_.begin() : found;
    graph taken = std::move(*found);
    others_.erase(found);
    return taken;
}

void recent_graphs::recall(llama_context & ctx, const llama_ubatch & batch) {
    // A draft context catches up on any number of tokens, with no outputs. Those batches take turns in one place.
    const shape wanted = ctx.n_outputs ? shape{ batch.n_tokens, batch.n_seqs_unq, ctx.n_outputs } : shape{ 1, 0, 0 };
    const bool  pools = ctx.cparams.embeddings; // llama.cpp never runs such a graph twice
    const bool  keeps = batch.n_tokens <= max_cached_batch && !pools && !ctx.cparams.pipeline_parallel;
    const auto  last  = std::exchange(current_, keeps ? std::optional(wanted) : std::nullopt);
    // llama.cpp drops its own graph whenever the tensors that graphs point to may have moved.
    if (!keeps || !last || !ctx.gf_res_prev_active) {
        others_.clear();
    } else if (wanted != *last) {
        graph        other = take(ctx, wanted);
        const size_t bytes = buffer_bytes(ctx);
        const bool   holds = other.batch == wanted && other.buffer_bytes == bytes;
        ggml_backend_sched_swap_buffers(ctx.sched.get(), other.splits.get());
        llm_graph_result_ptr & nodes = ctx.gf_res_prev[ctx.n_outputs > 0];
        std::swap(nodes, ctx.gf_res_prev[(*last)[2] > 0]); // llama.cpp has one for batches with outputs, and one for the rest
        others_.push_back({ *last, bytes, std::exchange(nodes, std::move(other.nodes)), std::exchange(ctx.sched, std::move(other.splits)) });
        ctx.gf_res_prev_active = holds ? nodes.get() : nullptr;
    }
}

} // namespace expertd
