#pragma once

#include "llama-grammar.h"

namespace expertd {

// llama.cpp scans the vocabulary once for each open alternative of a grammar, and a thousand tools are a
// thousand alternatives. This shows those that expect one certain character only the tokens that have it.
llama_grammar_candidates rejected_tokens(const llama_grammar_rules &, const llama_grammar_stacks &, const llama_grammar_candidates &);

} // namespace expertd
