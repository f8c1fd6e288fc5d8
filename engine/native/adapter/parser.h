#pragma once

#include "peg-parser.h"

namespace expertd {

// What a builder has built so far. llama-common has no other way to go on building a parser that is finished.
common_peg_arena & arena_of(common_peg_parser_builder &);

} // namespace expertd
