#include "workspace.h"

#include "../cache/context/meter.h"
#include "llama-context.h"
#include "llama-kv-cache.h"
#include "llama-model.h"

#include <utility>

namespace expertd {
namespace {

std::map<ggml_backend_buffer_type_t, size_t> by_type(const scratch_sizes & sizes) {
    std::map<ggml_backend_buffer_type_t, size_t> result;
    for (const auto & [backend, bytes] : sizes) {
        if (ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(backend); !ggml_backend_buft_is_host(type)) {
            result[type] += bytes;
        }
    }
    return result;
}

} // namespace

void release_buffers(llama_context & ctx) {
    ctx.synchronize();
    ctx.meter->uploads().release();
    ctx.sched.reset();
    ctx.sched_need_reserve = true;
}

std::map<ggml_backend_buffer_type_t, size_t> measured_scratch(const llama_context & ctx) {
    scratch_sizes sizes;
    grow_scratch(sizes, ctx.sched.get(), ctx.gf_res_reserve->get_gf());
    return by_type(sizes);
}

workspace::workspace(llama_context & ctx, const llama_memory_params & params, uint32_t n_ctx, uint32_t n_batch) :
    ctx_(ctx),
    params_(params),
    caches_(movable_caches(ctx.memory.get())) {
    // Some models choose their RoPE factors by the context's length, so it must not follow the cache's size.
    ctx.cparams.n_ctx = ctx.cparams.n_ctx_seq = n_ctx;
    ctx.cparams.n_batch                       = n_batch;
    ctx.output_ids.resize(n_batch, -1);
}

bool workspace::attends_to_all() const {
    const llm_arch arch = ctx_.model.arch; // these two have a mask for each head, which cannot go with a list of cells
    return !ctx_.cparams.fused_kv_rows || arch == LLM_ARCH_INKLING2 || arch == LLM_ARCH_INKLING2_LOOP;
}

bool workspace::has_buffers() const { return ctx_.sched != nullptr; }

uint32_t workspace::used_cells() const { return full_cache()->get_cells(0).get_used(); }

workspace::use_by_type workspace::held() const {
    use_by_type result;
    for (const auto & [type, bytes] : ctx_.memory->memory_breakdown()) {
        result[type].kv = bytes;
    }
    for (const auto & [type, bytes] : ctx_.model.memory_breakdown()) {
        result[type].weights = bytes;
    }
    for (const auto & [type, bytes] : ctx_.moe_cache ? ctx_.moe_cache->memory_breakdown() : std::map<ggml_backend_buffer_type_t, size_t>{}) {
        result[type].cache = bytes;
    }
    for (size_t i = 0; ctx_.sched && i < ctx_.backend_ptrs.size(); ++i) {
        result[ctx_.backend_buft[i]].buffers += ggml_backend_sched_get_buffer_size(ctx_.sched.get(), ctx_.backend_ptrs[i]);
        result[ctx_.backend_buft[i]].lookahead += ctx_.meter->uploads().held_bytes(ctx_.backend_ptrs[i]);
    }
    for (const auto & [type, bytes] : by_type(ctx_.meter->scratch())) {
        result[type].scratch = bytes;
    }
    return result;
}

// As llama.cpp would make the memory for these sizes, with no data.
llama_memory_ptr workspace::outline(sizes wanted) const {
    llama_cparams cparams = ctx_.cparams;
    cparams.n_ctx = cparams.n_ctx_seq = wanted.n_cells;
    cparams.n_ubatch                  = wanted.n_chunk;
    cparams.flash_attn                = !full_cache()->v_trans; // what it was before llama.cpp tried it
    llama_memory_params params        = params_;
    params.ctx_type                   = cparams.ctx_type;
    params.no_alloc                   = true;
    return llama_memory_ptr(ctx_.model.create_memory(params, cparams));
}

workspace::use_by_type workspace::measure(sizes wanted, bool with_cache) {
    const llama_memory_ptr memory = outline(wanted);
    use_by_type            result;
    for (const auto & [type, bytes] : memory->memory_breakdown()) {
        result[type].kv = bytes;
    }

    // With a scheduler of its own, because measuring frees a scheduler's buffers.
    const llama_cparams & cparams = ctx_.cparams;
    std::vector<size_t>   bytes(ctx_.backend_ptrs.size());
    ctx_.synchronize();
    ggml_backend_sched_ptr serving = std::exchange(
        ctx_.sched, ggml_backend_sched_ptr(ggml_backend_sched_new(ctx_.backend_ptrs.data(), ctx_.backend_buft.data(), bytes.size(),
                                                                  ctx_.graph_max_nodes(), cparams.pipeline_parallel, cparams.op_offload)));
    llama_moe_cache_ptr hidden = with_cache ? nullptr : std::move(ctx_.moe_cache);
    ctx_.graph_reserve(wanted.n_chunk, cparams.n_seq_max, std::min(wanted.n_chunk, cparams.n_outputs_max), memory->init_full().get(),
                       true, bytes.data());
    for (const auto & [type, size] : measured_scratch(ctx_)) {
        result[type].scratch = size;
    }
    if (hidden) {
        ctx_.moe_cache = std::move(hidden);
    }
    ctx_.sched = std::move(serving);
    for (size_t i = 0; i < bytes.size(); ++i) {
        result[ctx_.backend_buft[i]].buffers += bytes[i];
    }
    for (const auto & [type, size] : ctx_.meter->uploads().lookahead_bytes(ctx_.model, wanted.n_chunk)) {
        result[type].lookahead = size;
    }
    return result;
}

// A sliding window's size follows the chunk, so it may shrink while the full cache grows.
void workspace::resize_kv(sizes wanted) {
    const llama_memory_ptr              memory  = outline(wanted);
    const std::vector<llama_kv_cache *> targets = movable_caches(memory.get());
    for (const bool shrinking : { true, false }) {
        for (size_t i = 0; i < caches_.size(); ++i) {
            if ((targets[i]->get_size() < caches_[i]->get_size()) == shrinking) {
                resize(*caches_[i], targets[i]->get_size());
            }
        }
    }
}

void workspace::reserve(sizes wanted) {
    ctx_.meter->uploads().lend(wanted.lookahead);
    ctx_.cparams.n_ubatch   = wanted.n_chunk;
    ctx_.sched_need_reserve = true;
    ctx_.sched_reserve();
}

} // namespace expertd
