// To take back a draft, a recurrent state is copied after each of the batch's tokens. llama.cpp has rows for a whole
// draft in every slot, though only the running streams use theirs. Here all slots share a few rows, which follow their
// own. A batch's sequences move to the last slots, so that its copies lie right behind them, one batch's width apart.
#pragma once

#include "llama-cparams.h"

#include <cstdint>

class llama_memory_recurrent;
struct llama_context;
struct llama_ubatch;

namespace expertd {

// The most drafted tokens in a batch, padding included.
uint32_t most_drafted(const llama_context &);

// For the patches.

// Enough for one stream's longest draft, and for a token in each stream.
uint32_t count_copy_rows(uint32_t longest_draft, uint32_t n_slots);

// Before the batch gets its slots.
void make_room_for_copies(llama_context &, const llama_ubatch &);

// By how many tokens the batch can be rolled back, if its slots start at `first`.
uint32_t count_copies(const llama_memory_recurrent &, const llama_ubatch &, uint32_t first);

// How many rows behind its own a sequence of the last batch had its state so many tokens earlier.
uint32_t copy_offset(const llama_memory_recurrent &, uint32_t n_tokens);

// For a memory with no layers. The sequence gets a slot of its own, at that position.
void leave_shared_slot(llama_memory_recurrent &, llama_seq_id, llama_pos);

// A graph makes only the copies that its batch can use.
llama_cparams with_copies(const llama_context &, const llama_ubatch &);

} // namespace expertd
