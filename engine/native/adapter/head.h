// An MTP head has a context of its own, for its KV cells and its graphs. All else that it runs with is the model's.
#pragma once

#include "context.h"

namespace expertd {

// From now on the head computes on the model's streams and threads, so the two need no waits between them and one
// scratch memory. Free the head's context first.
void join_head(llama_context & head, llama_context & model);

// While it lives, a head's batch goes through the model's expert cache. It does nothing for any other context.
class head_turn {
  public:
    explicit head_turn(llama_context &);
    head_turn(const head_turn &) = delete;
    ~head_turn();

  private:
    llama_context &                 ctx_;
    std::shared_ptr<expert_runtime> own_; // null where it is not a head
};

// The model leaves its head a hidden state for each token of a chunk, on the device. They are gone after `release_buffers`.
bytes_by_type state_bytes(const llama_context & model, uint32_t n_chunk);
void          reserve_states(llama_context & model, const stand_ins &); // throws where the device refuses

} // namespace expertd
