#include "bridge/text/forms.h"

#include "bridge/reply.h"
#include "grammar/constraints.h"

namespace {

// llama-common lets any text precede a required call, and a model with nothing to call then never ends.
common_peg_arena without_content(common_peg_arena parser) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        const auto * node = std::get_if<common_peg_tag_parser>(&parser.get(id));
        if (node && node->tag == common_chat_peg_builder::CONTENT) {
            parser.get(id) = common_peg_space_parser{};
        }
    }
    return parser;
}

// Whether its grammar looks for the start of a call by itself, and lets any text before that through.
bool scans_for_calls(const common_peg_arena & parser) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        const auto * rule = std::get_if<common_peg_rule_parser>(&parser.get(id));
        if (rule && rule->start != COMMON_PEG_INVALID_PARSER_ID) {
            return true;
        }
    }
    return false;
}

} // namespace

std::vector<common_chat_params> expertd::forms_of(
        common_chat_templates_inputs inputs, const common_json & body, const applier & apply, std::vector<std::string> & relaxed) {
    const bool has_schema = body.contains("json_schema");
    if (!inputs.tools.empty()) {
        // The template gets these in place of the stand-ins.
        inputs.chat_template_kwargs.try_emplace("tools", body.at(body.contains("shown_tools") ? "shown_tools" : "tools").dump());
        if (has_schema) {
            inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_REQUIRED;
        }
    }
    const auto           strict = body.value("strict_tools", std::vector<std::string>());
    expertd::constraints constraints(inputs.tools, { strict.begin(), strict.end() });

    std::vector<common_chat_params>       forms;
    std::vector<const common_peg_arena *> allowed;
    common_peg_arena                      calls_alone;
    const bool must_call = inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED;
    if (must_call || !has_schema) {
        constraints.restore(forms.emplace_back(apply(inputs)));
    }
    if (must_call) {
        if (forms.back().grammar.empty()) {
            throw std::invalid_argument("this chat template cannot be made to call a tool");
        }
        calls_alone = without_content(forms.back().parser);
        allowed.push_back(&calls_alone);
    }
    if (has_schema) {
        inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_AUTO;
        inputs.json_schema = constraints.take_answer(body.at("json_schema"));
        auto form          = apply(inputs);
        if (form.prompt.str().find(constraints.answer_name) != std::string::npos) { // this template prints it
            inputs.json_schema = body.at("json_schema").dump();
            form               = apply(inputs);
        }
        constraints.restore(forms.emplace_back(std::move(form)));
        allowed.push_back(&forms.back().parser);
    }

    auto & main = forms.back();
    if (!allowed.empty()) {
        main.grammar      = constraints.grammar(allowed, false);
        main.grammar_lazy = false;
    } else if (!inputs.tools.empty() && !main.grammar.empty()) {
        main.grammar = constraints.grammar({ &main.parser }, main.grammar_lazy || scans_for_calls(main.parser));
    }
    relaxed = std::move(constraints.relaxed);
    return forms;
}

EXPERTD_API const char * expertd_schema_grammar(const char * request) {
    return expertd::reply(request, [](const common_json & body) {
        std::vector<std::string> relaxed;
        const std::string        grammar = expertd::answer_grammar(body.at("schema"), relaxed);
        return common_json{ { "grammar", grammar }, { "relaxed", relaxed } };
    });
}
