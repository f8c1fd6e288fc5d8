#include "kv_memory.h"

#include "../cache/policy/layout.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsa.h"
#include "llama-kv-cache-dsv4.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache-msa.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <typeinfo>

namespace expertd {
namespace {

// Not a class derived from it, which may keep more by cell.
template <typename Memory>
Memory * exactly(llama_memory_i * memory) {
    return memory && typeid(*memory) == typeid(Memory) ? static_cast<Memory *>(memory) : nullptr;
}

kv_parts parts_of(llama_memory_i * memory) {
    if (auto * kv = exactly<llama_kv_cache>(memory)) {
        return { { kv } };
    }
    if (const auto * both = exactly<llama_kv_cache_iswa>(memory)) {
        return { { both->get_base() }, { both->get_swa() } };
    }
    if (const auto * hybrid = exactly<llama_memory_hybrid>(memory)) {
        return parts_of(hybrid->get_mem_attn());
    }
    if (const auto * hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        return parts_of(hybrid->get_mem_attn());
    }
    if (const auto * hybrid = exactly<llama_memory_hybrid_idx>(memory)) {
        return hybrid->get_mem_idx() ? kv_parts{ { hybrid->get_mem_attn() }, { hybrid->get_mem_idx() } } : parts_of(hybrid->get_mem_attn());
    }
    if (const auto * msa = exactly<llama_kv_cache_msa>(memory)) {
        return { { msa->get_base() }, { msa->get_idx() } };
    }
    if (const auto * dsa = exactly<llama_kv_cache_dsa>(memory)) {
        return { { dsa->get_mla() }, { dsa->get_lid() } };
    }
    if (const auto * both = exactly<llama_kv_cache_dsa_iswa>(memory)) {
        return { { both->get_dsa()->get_mla() }, { both->get_dsa()->get_lid() }, { both->get_swa() } };
    }
    if (const auto * dsv4 = exactly<llama_kv_cache_dsv4>(memory)) {
        llama_kv_cache * tokens = dsv4->get_raw()->get_base();
        return { { tokens },
                 { dsv4->get_csa(), tokens, dsv4->get_csa_state()->get_ratio() },
                 { dsv4->get_hca(), tokens, dsv4->get_hca_state()->get_ratio() },
                 { dsv4->get_lid(), tokens, dsv4->get_csa_state()->get_ratio() },
                 { dsv4->get_raw()->get_swa() } };
    }
    return {};
}

std::set<llama_seq_id> sequences_of(const llama_batch & batch) {
    std::set<llama_seq_id> sequences;
    std::transform(batch.seq_id, batch.seq_id + batch.n_tokens, std::inserter(sequences, sequences.end()), [](auto * ids) { return ids[0]; });
    return sequences;
}

bool is_kv_in_ram(const ggml_tensor * view) {
    const ggml_tensor * cache    = view->view_src;
    const auto          is_named = [&](const char * start) { return std::string_view(cache->name).rfind(start, 0) == 0; };
    return cache && cache->buffer && ggml_backend_buffer_is_host(cache->buffer) && (is_named("cache_k") || is_named("cache_v") || is_named("cache_idx"));
}

} // namespace

kv_parts movable_parts(llama_memory_i * memory) { return sharing_caches(memory).empty() ? parts_of(memory) : kv_parts{}; }

std::vector<llama_kv_cache *> sharing_caches(llama_memory_i * memory) {
    std::vector<llama_kv_cache *> caches;
    for (const kv_part & part : parts_of(memory)) {
        if (part.cache->other) {
            caches.push_back(part.cache);
        }
    }
    return caches;
}

void forget_cells(llama_memory_i * memory) {
    if (auto * hybrid = exactly<llama_memory_hybrid_idx>(memory)) {
        hybrid->mem_idx_stale_set(-1, 0);
    }
}

void finish_copies(llama_context & ctx) {
    if (const auto update = ctx.get_memory()->init_update(&ctx, false); update->get_status() == LLAMA_MEMORY_STATUS_SUCCESS) {
        update->apply();
    }
}

bool can_spill(const llama_context & ctx) { return has_indexer(movable_parts(ctx.get_memory())) && ctx.cparams.flash_attn && ctx.cparams.offload_kqv; }

void spill(llama_context & ctx, uint32_t device_cells) {
    spill(movable_parts(ctx.get_memory()), device_cells);
    ctx.sched_need_reserve = true;
    ctx.sched_reserve();
}

void read_cells_in_place(const llm_graph_params & params, ggml_cgraph * graph) {
    // While llama.cpp tries flash attention, it would take one on the CPU for a sign that the device lacks it.
    const bool attends = params.ubatch.n_tokens <= max_cached_batch && !params.cparams.auto_fa;
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        ggml_tensor * node      = ggml_graph_node(graph, i);
        const bool    is_sparse = node->op == GGML_OP_FLASH_ATTN_EXT && node->op_params[4] > 0;
        if ((node->op == GGML_OP_GET_ROWS && is_kv_in_ram(node->src[0])) || (attends && is_sparse && is_kv_in_ram(node->src[1]))) {
            ggml_backend_sched_set_tensor_backend(params.sched, node, params.backend_cpu);
        }
    }
}

bool outgrows_pools(const llama_kv_cache & kv, const llama_batch & batch, uint32_t n_ubatch) {
    const uint64_t n_tokens = std::min<uint64_t>(batch.n_tokens, n_ubatch);
    uint64_t       n_scored = batch.n_tokens;
    for (const llama_seq_id sequence : sequences_of(batch)) {
        n_scored += kv.get_cells(sequence).seq_n_cells(sequence);
    }
    return n_tokens > max_cached_batch && n_tokens * n_scored > uint64_t(n_ubatch) * kv.get_size();
}

bool has_one_token_each(const llama_batch & batch) { return sequences_of(batch).size() == size_t(batch.n_tokens); }

} // namespace expertd
