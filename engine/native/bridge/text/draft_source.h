// A draft model or a head, with its context.
#pragma once

#include "speculative.h"

#include <memory>

namespace expertd {

// One sequence's part of the batch that the model has just run.
struct followed_chunk {
    llama_seq_id sequence;
    llama_pos    start;
    llama_tokens tokens;
    int          n_drafted, n_rejected, n_outputs; // each counts from the end of `tokens`
    bool         continues;                        // the last chunk of its sequence
};

// What a stream wants, and where its draft goes.
using draft_request  = std::pair<llama_seq_id, common_speculative_draft_params *>;
using draft_requests = std::vector<draft_request>;

class draft_source {
  public:
    virtual ~draft_source() = default;

    // Takes every batch, in its order, before the model runs another.
    virtual void follow(const std::vector<followed_chunk> &) = 0;

    // Leaves no drafted token in the context.
    virtual void draft(const draft_requests &) = 0;

    // A source may put off reading what it follows. These are for before its context's memory is used directly.
    virtual void catch_up(llama_seq_id) {}
    virtual void forget(llama_seq_id, llama_pos /* from */) {}
};

// For a draft model, and for an MTP head of one layer with a KV cache of its own.
std::unique_ptr<draft_source> make_lazy_source(llama_context * target, llama_context * source, bool is_head);

// For every other head: llama-common's drafters, which run at each step.
std::unique_ptr<draft_source> make_eager_source(common_params_speculative);

} // namespace expertd
