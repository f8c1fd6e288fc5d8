// The forms that a reply may take: calls, a JSON answer, or either.
//
// llama-common is given small stand-ins for the schemas, and makes each form's parser from those.
// engine/text/grammar/formats.py then replaces the parts that read the stand-ins, and writes the grammar.

#pragma once

#include "chat.h"

#include <functional>

namespace expertd {

using applier = std::function<common_chat_params(const common_chat_templates_inputs &)>;

// The last is the main one, with the prompt. llama-common ignores tools once it has a schema, so a request
// with both is applied once for each.
std::vector<common_chat_params> forms_of(common_chat_templates_inputs inputs, const common_json & body, const applier & apply);

// For `Parser` in engine/text/grammar/peg.py, which may edit `kept`, the copy of the form's parser that reads replies.
common_json describe(const common_chat_params & form, common_peg_arena & kept);

} // namespace expertd
