// The forms that a reply may take: calls, a JSON answer, or either.

#pragma once

#include "chat.h"

#include <functional>

namespace expertd {

using applier = std::function<common_chat_params(const common_chat_templates_inputs &)>;

// The last is the main one, with the prompt and the grammar. llama-common ignores tools once it has a
// schema, so a request with both is applied once for each.
std::vector<common_chat_params> forms_of(
        common_chat_templates_inputs inputs, const common_json & body, const applier & apply, std::vector<std::string> & relaxed);

} // namespace expertd
