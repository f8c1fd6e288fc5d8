#pragma once

#include "../context/split_timers.h"
#include "../context/trace.h"
#include "../cpu/job.h"
#include "ggml-cpp.h"
#include "group_banks.h"
#include "llama-moe-cache.h"

#include <optional>

// The graph of a layer that reads the cache, and its run. A row is one token's use of one expert.
//
//   device   ... -> router -> ids
//   host     reads the ids, plans, and uploads each row's slot and the missing experts
//   device   every row, from the banks; those of the CPU read any slot, and are dropped
//   CPU      meanwhile its own rows, as one job outside the graph; nothing at all, not even a copy, if it has none
//   device   picks each row from one result or the other -> ...
//
// layer_graph.cpp builds it, and dispatch.cpp runs it from the scheduler's callbacks.
namespace expertd {

// A tensor flag, which the scheduler's patch knows too: the copy callback copies it, and waits for what it must.
constexpr int32_t caller_copies = 1 << 30;

class dispatcher;

// One lookup in one graph. It lives in the graph's own memory, since graphs are kept and run again.
struct lookup_site {
    dispatcher *         owner;
    ggml_backend_sched_t sched;
    int32_t              layer; // that owns the experts, which a looped model reads in several
    int32_t              n_tokens;
    int32_t              n_used;
    int32_t              n_cpu_rows;  // that the CPU's part has room for; 0 where it has none
    bool                 is_split;    // a prompt's batch, which the policy does not see
    bool                 more_passes; // the graph reads these experts again
    bool                 is_last;     // of the graph's lookups

    ggml_tensor * ids;
    ggml_tensor * routes;     // each row's slot, and from `picks_at` on its row in the two results joined
    ggml_tensor * input;      // of the experts
    ggml_tensor * cpu_result; // on the device
    ggml_tensor * merge_mark; // a host weight, to the scheduler, which asks for it when `cpu_result` is due

    std::optional<expert_ffn> ffn; // empty where a job cannot compute these experts, so that all misses are uploaded

    int32_t n_rows() const { return n_tokens * n_used; }
    int32_t picks_at() const { return GGML_PAD(n_rows(), 64); } // Vulkan reads row numbers only from aligned memory
};

class dispatcher {
  public:
    dispatcher(cache_policy &, std::vector<group_banks>);

    // As llama_moe_cache's two steps. `layer` owns the experts.
    llama_moe_cache_lookup build_lookup(const llm_graph_context &, const llama_moe_cache &, const llama_moe_cache_layer &,
                                        int32_t layer, ggml_tensor * ids);
    ggml_tensor * build_experts(const llm_graph_context &, const llama_moe_cache_lookup &, ggml_tensor * input, ggml_tensor * ids,
                                llama_moe_cache_build_experts_t, void * user_data);

    // A lookup's run, in this order: the copy of its routes, the split that reads them, and the copy of the CPU's result.
    void        look_up(const lookup_site &, ggml_tensor * routes, expert_runtime &);
    ggml_status compute(const lookup_site &, ggml_cgraph * split, expert_runtime &);
    void        merge(const lookup_site &, expert_runtime &);

  private:
    group_banks & banks_of(int32_t layer) { return groups_[policy_.group_of(layer)]; }
    int32_t *     staging(int32_t layer);
    bool          splits(int32_t layer, int64_t n_tokens) const;
    ggml_tensor * placeholder(ggml_tensor *, lookup_site *) const;

    void    plan_decode(const lookup_site &, const lookup &, ggml_tensor * routes, expert_runtime &);
    void    plan_prompt(const lookup_site &, const lookup &, ggml_tensor * routes, expert_runtime &);
    void    send_routes(const lookup_site &, const std::vector<int32_t> & slots, ggml_tensor * routes, expert_runtime &);
    void    fetch_input(const lookup_site &, expert_runtime &);
    int64_t run_job(const lookup_site &, expert_runtime &);

    cache_policy &           policy_;
    std::vector<group_banks> groups_;
    trace                    trace_;
    int32_t                  max_rows_;

    ggml_backend_buffer_ptr              placeholders_;
    std::vector<ggml_backend_buffer_ptr> staging_; // by group; pinned, so that the routes do not block

    // Of the lookup that is running.
    std::vector<int32_t> ids_;
    std::vector<int32_t> slots_;    // by expert
    std::vector<placed>  later_;    // to prefetch once the CPU has computed them
    std::vector<int32_t> cpu_rows_; // among all rows
    std::vector<job_row> job_rows_; // the same, with their outputs one after another
    size_t               cpu_bytes_ = 0;
    bool                 is_staged_ = false; // the device must wait for the workers' uploads
    split_plan           split_;
    int64_t              started_ns_ = 0;
    int64_t              queue_ns_   = 0;
};

} // namespace expertd
