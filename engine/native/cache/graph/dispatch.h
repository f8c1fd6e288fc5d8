#pragma once

#include "../../memory/absent.h"
#include "../context/split_timers.h"
#include "../context/trace.h"
#include "../cpu/job.h"
#include "ggml-cpp.h"
#include "group_banks.h"
#include "llama-moe-cache.h"
#include "site.h"

namespace expertd {

// Builds the lookups that site.h describes, and runs them.
class dispatcher {
  public:
    dispatcher(cache_policy &, absent_experts &, std::vector<group_banks>);

    // As llama_moe_cache's two steps. `layer` owns the experts.
    llama_moe_cache_lookup build_lookup(const llm_graph_context &, const llama_moe_cache &, const llama_moe_cache_layer &,
                                        int32_t layer, ggml_tensor * ids);
    ggml_tensor * build_experts(const llm_graph_context &, const llama_moe_cache_lookup &, ggml_tensor * input, ggml_tensor * ids,
                                llama_moe_cache_build_experts_t, void * user_data);

    // A lookup's run, in this order: the copy of its routes, the split that reads them, the copy of the CPU's result,
    // and, once the split that reads that has been launched, the uploads that only fill the cache.
    void        look_up(const lookup_site &, ggml_tensor * routes, expert_runtime &);
    ggml_status compute(const lookup_site &, ggml_cgraph * split, expert_runtime &);
    void        merge(const lookup_site &, expert_runtime &);
    void        prefetch(const lookup_site &, expert_runtime &);

  private:
    group_banks & banks_of(int32_t layer) { return groups_[policy_.group_of(layer)]; }
    bool          splits(int32_t layer, int64_t n_tokens) const;
    bool          gathers(int32_t layer, int64_t n_rows) const;
    ggml_tensor * placeholder(ggml_tensor *, lookup_site *) const;
    ggml_tensor * build_merge(const llm_graph_context &, lookup_site &, ggml_tensor * result);

    lookup      asked(const lookup_site &) const;
    void        fetch(const lookup_site &, expert_runtime &);
    bool        refill(const lookup_site &, expert_runtime &);
    void        plan_decode(const lookup_site &, ggml_tensor * routes, expert_runtime &);
    void        plan_prompt(const lookup_site &, ggml_tensor * routes, expert_runtime &);
    void        route(const lookup_site &, int32_t device_parts, expert_runtime &);
    void        send_routes(const lookup_site &, ggml_tensor * routes);
    void        start_job(const lookup_site &, expert_runtime &);
    int64_t     finish_job(const lookup_site &, expert_runtime &);
    void        launch_first(const lookup_site &, ggml_cgraph * split);
    void        launch_last(const lookup_site &, ggml_cgraph * split);
    void        send_neurons(const lookup_site &);
    void        compute_decode(const lookup_site &, ggml_cgraph * split, expert_runtime &);
    void        compute_prompt(const lookup_site &, ggml_cgraph * split, expert_runtime &);

    cache_policy &           policy_;
    absent_experts &         absent_;
    std::vector<group_banks> groups_;
    trace                    trace_;
    int32_t                  max_rows_;
    ggml_backend_buffer_ptr  placeholders_;

    // Of the lookup that is running. The pointers are into its device's host_rows.
    int32_t *            ids_     = nullptr;
    int32_t *            routes_  = nullptr;
    float *              outputs_ = nullptr; // as `cpu_result`, and then the neurons of a divided miss
    std::vector<int32_t> slots_;             // by expert; n_slots for the CPU's
    std::vector<job_row> job_rows_;
    std::vector<int32_t> divided_rows_;
    int32_t              n_results_ = 0; // of `job_rows_`, those that are not divided
    ggml_status          status_    = GGML_STATUS_SUCCESS;
    size_t               cpu_bytes_ = 0, link_bytes_ = 0;
    side_stream *        beside_       = nullptr; // for its uploads, if it has that; its split is then launched in two
    bool                 is_marked_    = false;   // it has uploads there
    bool                 is_divisible_ = false;
    bool                 is_started_   = false;   // its job
    bool                 is_contended_ = false;   // its job, by a prefetch

    const decision * decided_   = nullptr; // of a decode step
    uint32_t         drafted_   = 0;
    bool             is_timed_  = false;
    uint64_t         n_divided_ = 0;

    split_plan split_; // of a prompt's batch
    bool       is_staged_  = false; // the device must wait for the workers' uploads
    int64_t    started_ns_ = 0, queue_ns_ = 0;
};

} // namespace expertd
