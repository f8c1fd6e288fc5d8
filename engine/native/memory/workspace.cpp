#include "workspace.h"

#include "../adapter/head.h"
#include "../cache/context/runtime.h"
#include "llama-kv-cache.h"
#include "llama-model.h"

#include <algorithm>

namespace expertd {
namespace {

void enter(workspace::use_by_type & uses, size_t workspace::use::*field, const bytes_by_type & sizes) {
    for (const auto & [type, bytes] : sizes) {
        uses[type].*field += bytes;
    }
}

workspace::use_by_type use_of(const llama_memory_i * memory, const compute_memory & compute) {
    workspace::use_by_type uses;
    enter(uses, &workspace::use::kv, memory ? memory->memory_breakdown() : bytes_by_type{});
    enter(uses, &workspace::use::kv, compute.states);
    enter(uses, &workspace::use::buffers, compute.buffers);
    enter(uses, &workspace::use::lookahead, compute.lookahead);
    enter(uses, &workspace::use::scratch, compute.scratch);
    return uses;
}

} // namespace

workspace::use_by_type memory_use(const llama_context & ctx) {
    const llama_model &    model = ctx.get_model();
    workspace::use_by_type uses  = use_of(ctx.get_memory(), held_compute(ctx));
    enter(uses, &workspace::use::weights, model.memory_breakdown());
    if (const llama_moe_cache * cache = cache_of(ctx)) {
        enter(uses, &workspace::use::cache, cache->memory_breakdown());
    }
    // These tables stay on disk in every load mode, and a token reads a few of their rows.
    for (const ggml_tensor * table : model.can_prefetch) {
        uses[ggml_backend_buffer_get_type(table->buffer)].weights -= ggml_nbytes(table);
    }
    return uses;
}

workspace::workspace(llama_context & ctx, const llama_memory_params & params, uint32_t n_ctx, uint32_t n_batch, uint32_t device_cells) :
    ctx_(ctx),
    params_(params),
    parts_(movable_parts(ctx.get_memory())),
    device_cells_(device_cells) {
    for (llama_kv_cache * cache : sharing_caches(ctx.get_memory())) {
        follow_source(*cache);
    }
    set_limits(ctx, n_ctx, n_batch);
}

// Given a list of cells, CUDA reads only those of an F16 cache. Any other type it first converts, from the first cell to
// the last that attention may meet (launch_fattn in fattn-common.cuh).
bool workspace::attends_to_all() const {
    if (!full_cache() || full_cache()->get_n_stream() > 1) {
        return false;
    }
    const bytes_by_type kv        = full_cache()->memory_breakdown();
    const bool          on_device = std::any_of(kv.begin(), kv.end(), [](const auto & part) { return !ggml_backend_buft_is_host(part.first); });
    const bool          converts  = on_device && (params_.type_k != GGML_TYPE_F16 || params_.type_v != GGML_TYPE_F16);
    const llm_arch      arch      = ctx_.get_model().arch; // these two have a mask for each head, which cannot go with a list of cells
    return !ctx_.get_cparams().fused_kv_rows || converts || arch == LLM_ARCH_INKLING2 || arch == LLM_ARCH_INKLING2_LOOP;
}

// MiniMax-M3 scores and masks the cells for each of its indexer's heads.
uint32_t workspace::mask_depth() const {
    const llama_model & model = ctx_.get_model();
    return model.arch == LLM_ARCH_MINIMAX_M3 ? std::max(1u, model.hparams.indexer_n_head) : 1;
}

void workspace::narrow_attention() {
    for (const kv_part & part : full_caches()) {
        expertd::narrow_attention(*part.cache);
    }
}

void workspace::gather(const std::vector<int32_t> & sequences, uint32_t n_free) {
    ctx_.synchronize();
    forget_cells(ctx_.get_memory());
    for (const kv_part & part : full_caches()) {
        expertd::gather(*part.cache, sequences, n_free);
    }
}

bool workspace::has_buffers() const { return ctx_.get_sched() != nullptr; }

// As llama.cpp would make the memory for these sizes, with no data.
llama_memory_ptr workspace::outline(sizes wanted) const {
    llama_cparams cparams = ctx_.get_cparams();
    cparams.n_ctx = cparams.n_ctx_seq = wanted.n_cells;
    cparams.n_ubatch                  = wanted.n_chunk;
    cparams.flash_attn                = !has_transposed_values(*full_cache()); // what it was before llama.cpp tried it
    llama_memory_params params        = params_;
    params.ctx_type                   = cparams.ctx_type;
    params.no_alloc                   = true;
    llama_memory_ptr memory(ctx_.get_model().create_memory(params, cparams));
    spill(movable_parts(memory.get()), device_cells_);
    return memory;
}

workspace::use_by_type workspace::measure(sizes wanted, bool with_cache) {
    const llama_memory_ptr resized = full_cache() ? outline(wanted) : nullptr;
    llama_memory_i *       memory  = resized ? resized.get() : ctx_.get_memory();
    return use_of(memory, measure_compute(ctx_, *memory, wanted.n_chunk, with_cache, wanted.lookahead));
}

void workspace::resize_kv(sizes wanted) {
    if (wanted.n_cells < full_cache()->get_size()) {
        forget_cells(ctx_.get_memory());
    }
    resize(parts_, movable_parts(outline(wanted).get()));
}

void workspace::keep_host_buffer(size_t size) {
    release_buffers(ctx_);
    host_buffer_.reset(ggml_backend_buft_alloc_buffer(host_type_of(ctx_), size));
    if (host_buffer_) {
        host_arena_.emplace(host_type_of(ctx_)).add(host_buffer_.get(), 0);
        host_arena_->overflow = ggml_backend_cpu_buffer_type();
    }
}

void workspace::reserve(sizes wanted) { reserve(wanted, {}, {}); }

void workspace::reserve(sizes wanted, stand_ins buffers, const stand_ins & lookahead) {
    if (host_arena_) {
        buffers[host_type_of(ctx_)] = host_arena_->at_least(host_buffer_->size);
    }
    runtime_of(ctx_).uploads.lend(wanted.lookahead, lookahead);
    reserve_buffers(ctx_, wanted.n_chunk, buffers);
    reserve_states(ctx_, lookahead);
}

void workspace::borrow(sizes wanted, arenas & lenders, const bytes_by_type & buffer_sizes) {
    stand_ins exact, roomy;
    for (auto & [type, lender] : lenders) {
        exact[type] = lender.exact();
        roomy[type] = lender.at_least(buffer_sizes.at(type));
    }
    for (ggml_backend_t backend : backends_of(ctx_)) {
        const auto found = exact.find(ggml_backend_get_default_buffer_type(backend));
        if (found != exact.end() && !ggml_backend_supports_buft(backend, found->second)) {
            throw std::runtime_error("the backend takes no memory but its own");
        }
    }
    llama_kv_cache & window = *parts_.back().cache;
    if (const uint32_t n_cells = movable_parts(outline(wanted).get()).back().cache->get_size(); n_cells > window.get_size()) {
        window_.emplace(window, n_cells, exact);
    }
    reserve(wanted, roomy, exact);
    for (auto & [type, lender] : lenders) {
        lender.overflow = type; // for a graph that packs worse than the one just reserved for
    }
}

void workspace::release() {
    release_buffers(ctx_);
    if (window_) {
        window_->give_back();
        window_.reset();
    }
}

} // namespace expertd
