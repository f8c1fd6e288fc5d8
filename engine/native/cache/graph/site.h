#pragma once

#include "../cpu/ffn.h"
#include "ggml-backend.h"

// The graph of a layer that reads the cache, and its run. A row is one token's use of one expert.
//
//   device   ... -> router -> ids
//   host     fetches the ids and the input, plans, and uploads each row's route and the missing experts
//   device   every row, from the banks; those of the CPU read any slot, and are dropped
//   CPU      meanwhile its own rows, as one job outside the graph; nothing at all, not even a copy, if it has none
//   device   picks each row from one result or the other -> ...
//
// Of a divided miss the CPU computes only some neurons, which are written over the device's before its last product.
// That cuts no row of any matrix: the CPU would read the gaps too.
//
// layer_graph.cpp builds it, and dispatch.cpp runs it from the scheduler's callbacks.
namespace expertd {

// A tensor flag, which the scheduler's patch knows too: the copy callback copies it, and waits for what it must.
constexpr int32_t caller_copies = 1 << 30;

class dispatcher;

// One lookup in one graph. It lives in the graph's own memory, since graphs are kept and run again.
struct lookup_site {
    dispatcher * owner;
    int32_t      layer; // that owns the experts, which a looped model reads in several
    int32_t      n_tokens;
    int32_t      n_used;
    int32_t      n_cpu_rows;  // that the CPU's part has room for; 0 where it has none
    bool         is_split;    // a prompt's batch, which the policy does not see
    bool         gathers;     // it reads only the first slots, one for each expert of a layer
    bool         more_passes; // the graph reads these experts again
    bool         is_last;     // of the graph's lookups

    ggml_tensor * fetched;    // the ids, and then the experts' input if the CPU has a part
    ggml_tensor * routes;     // each row's slot, and from `picks_at` on its row in the two results joined
    ggml_tensor * down;       // the device's last product
    ggml_tensor * cpu_result; // on the device
    ggml_tensor * merge_mark; // a host weight, to the scheduler, which asks for it when `cpu_result` is due

    std::optional<expert_ffn> ffn; // empty where the CPU has no part, so that all misses are uploaded

    int32_t n_rows() const { return n_tokens * n_used; }
    int32_t picks_at() const { return GGML_PAD(n_rows(), 64); } // Vulkan reads row numbers only from aligned memory
};

} // namespace expertd
