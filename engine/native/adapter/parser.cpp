#include "parser.h"

common_peg_arena & expertd::arena_of(common_peg_parser_builder & builder) { return builder.arena_; }
