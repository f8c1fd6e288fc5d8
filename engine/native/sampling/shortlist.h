// Listing 200,000 tokens to keep 40 takes a millisecond, for each token. This is part of llama-common.
#pragma once

#include "common.h"

namespace expertd {

constexpr int32_t longest_shortlist = 1024;

// A penalty changes the logits only of tokens that are among this many of the last.
int32_t penalized_window(const common_params_sampling &);

// Lists only the tokens that can pass top-k: those whose logit a bias or a penalty changes before it, and enough
// of the highest that k of them are unchanged. False where the samplers need every token.
bool shortlist(const common_params_sampling &, const llama_tokens & recent, llama_context *, int index, std::vector<llama_token_data> & list);

} // namespace expertd
