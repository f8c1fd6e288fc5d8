#include "context.h"

#include "../cache/context/runtime.h"
#include "head.h"
#include "llama-model.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace expertd {
namespace {

bytes_by_type by_type(const scratch_sizes & sizes) {
    bytes_by_type result;
    for (const auto & [backend, bytes] : sizes) {
        if (ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(backend); !ggml_backend_buft_is_host(type)) {
            result[type] += bytes;
        }
    }
    return result;
}

// Of the graph that a context has just measured.
bytes_by_type measured_scratch(const llama_context & ctx) {
    scratch_sizes sizes;
    grow_scratch(sizes, ctx.sched.get(), ctx.gf_res_reserve->get_gf());
    return by_type(sizes);
}

// One that holds every expert and has a CPU part, with no memory.
llama_moe_cache_ptr outline_cache(const llama_context & ctx) {
    return std::make_unique<llama_moe_cache>(ctx.model, true, ctx.backend_ptrs, ctx.backend_buft, SIZE_MAX, 1.0f);
}

void forget_graphs(llama_context & ctx) {
    for (auto & graph : ctx.gf_res_prev) {
        graph->reset();
    }
    ctx.gf_res_prev_active = nullptr;
}

// The batches that need the largest buffers, in tokens. A head only fills its cells from a chunk, so its drafts count too.
std::vector<uint32_t> largest_batches(const llama_context & ctx, uint32_t n_chunk) {
    return ctx.runtime->drafts_for ? std::vector{ std::min<uint32_t>(max_cached_batch, n_chunk), n_chunk } : std::vector{ n_chunk };
}

} // namespace

expert_runtime & runtime_of(const llama_context & ctx) { return *ctx.runtime; }

const std::vector<ggml_backend_t> & backends_of(const llama_context & ctx) { return ctx.backend_ptrs; }

ggml_backend_t backend_of(const llama_context & ctx, ggml_backend_dev_t device) { return ctx.backend_from_dev(device); }

llama_moe_cache * cache_of(const llama_context & ctx) { return ctx.moe_cache.get(); }

llama_moe_cache_ptr exchange_cache(llama_context & ctx, llama_moe_cache_ptr cache) {
    ctx.synchronize();
    ctx.runtime->uploads.finish_prefetches();
    forget_graphs(ctx);
    if (ctx.runtime->head) {
        forget_graphs(*ctx.runtime->head);
    }
    ctx.cparams.moe_cache_size = cache ? cache->policy()->settings().size : 0;
    return std::exchange(ctx.moe_cache, std::move(cache));
}

// Some models choose their RoPE factors by the context's length, so it must not follow the KV cache's size.
void set_limits(llama_context & ctx, uint32_t n_ctx, uint32_t n_batch) {
    ctx.cparams.n_ctx = ctx.cparams.n_ctx_seq = n_ctx;
    ctx.cparams.n_batch                       = n_batch;
    ctx.output_ids.resize(n_batch, -1);
}

void release_buffers(llama_context & ctx) {
    ctx.synchronize();
    ctx.runtime->uploads.release();
    ctx.sched.reset();
    ctx.buf_h_nextn_dev.reset();
    ctx.h_nextn_dev        = nullptr;
    ctx.sched_need_reserve = true;
}

// As `sched_reserve`, with one graph where that lays out three. The scheduler keeps the types that it is made with.
void reserve_buffers(llama_context & ctx, uint32_t n_chunk, const stand_ins & types) {
    release_buffers(ctx);
    llama_cparams & cparams = ctx.cparams;
    cparams.n_ubatch        = n_chunk;
    const size_t max_nodes  = ctx.graph_max_nodes();
    ctx.gf_res_reserve->set_max_nodes(max_nodes);
    for (auto & graph : ctx.gf_res_prev) {
        graph->set_max_nodes(max_nodes);
    }
    const auto own = ctx.backend_buft;
    for (ggml_backend_buffer_type_t & type : ctx.backend_buft) {
        type = stand_in_for(types, type);
    }
    ctx.sched_new({ max_nodes, cparams.pipeline_parallel, cparams.op_offload });
    ctx.backend_buft = own;
    ctx.runtime->uploads.prepare(ctx.model, n_chunk);

    for (const uint32_t n_tokens : largest_batches(ctx, n_chunk)) {
        if (!ctx.graph_reserve(n_tokens, cparams.n_seq_max, std::min(n_tokens, cparams.n_outputs_max), ctx.memory->init_full().get())) {
            throw std::runtime_error("failed to allocate the compute buffers");
        }
    }
    for (size_t i = 0; i < own.size(); ++i) {
        ctx.backend_buf_exp_size[i] = ggml_backend_sched_get_buffer_size(ctx.sched.get(), ctx.backend_ptrs[i]);
    }
    ctx.runtime->uploads.reserve(); // last, since the compute buffer is the harder to find room for
    ctx.graph_has_logits   = ctx.gf_res_reserve->get_logits() != nullptr;
    ctx.sched_need_reserve = false;
}

ggml_backend_buffer_type_t host_type_of(const llama_context & ctx) { return ctx.backend_buft.back(); }

compute_memory held_compute(const llama_context & ctx) {
    const bool     is_outline = ctx.model.no_alloc();
    compute_memory held{ {}, {}, ctx.sched ? state_bytes(ctx, ctx.n_ubatch()) : bytes_by_type{}, is_outline ? measured_scratch(ctx) : by_type(ctx.runtime->scratch()) };
    for (size_t i = 0; ctx.sched && i < ctx.backend_ptrs.size(); ++i) {
        held.buffers[ctx.backend_buft[i]] +=
            is_outline ? ctx.backend_buf_exp_size[i] : ggml_backend_sched_get_buffer_size(ctx.sched.get(), ctx.backend_ptrs[i]);
        held.lookahead[ctx.backend_buft[i]] += ctx.runtime->uploads.held_bytes(ctx.backend_ptrs[i]);
    }
    return held;
}

// With a scheduler of its own, because measuring frees a scheduler's buffers.
compute_memory measure_compute(llama_context & ctx, llama_memory_i & memory, uint32_t n_chunk, bool with_cache, bool with_lookahead) {
    const llama_cparams & cparams = ctx.cparams;
    std::vector<size_t>   bytes(ctx.backend_ptrs.size());
    ctx.synchronize();
    ggml_backend_sched_ptr serving = std::exchange(
        ctx.sched, ggml_backend_sched_ptr(ggml_backend_sched_new(ctx.backend_ptrs.data(), ctx.backend_buft.data(), bytes.size(),
                                                                 ctx.graph_max_nodes(), cparams.pipeline_parallel, cparams.op_offload)));
    llama_moe_cache_ptr cache = std::exchange(ctx.moe_cache, with_cache ? outline_cache(ctx) : nullptr);
    const auto          ahead = with_lookahead ? ctx.runtime->uploads.outline(ctx.model, n_chunk) : nullptr;
    bytes_by_type       lookahead;
    if (ahead) {
        place_with(ctx.sched.get(), *ahead);
        lookahead[ggml_backend_get_default_buffer_type(ahead->backend())] = ahead->bytes();
    }
    for (const uint32_t n_tokens : largest_batches(ctx, n_chunk)) {
        std::vector<size_t> its(bytes.size());
        ctx.graph_reserve(n_tokens, cparams.n_seq_max, std::min(n_tokens, cparams.n_outputs_max), memory.init_full().get(), true, its.data());
        std::transform(its.begin(), its.end(), bytes.begin(), bytes.begin(), [](size_t a, size_t b) { return std::max(a, b); });
    }
    compute_memory measured{ {}, lookahead, state_bytes(ctx, n_chunk), measured_scratch(ctx) };
    ctx.moe_cache = std::move(cache);
    ctx.sched     = std::move(serving);
    for (size_t i = 0; i < bytes.size(); ++i) {
        measured.buffers[ctx.backend_buft[i]] += bytes[i];
    }
    return measured;
}

} // namespace expertd
