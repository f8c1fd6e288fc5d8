// llama-common's chat templates: a prompt and a parser for each request.

#include "bridge/reply.h"
#include "bridge/text/forms.h"
#include "chat-peg-parser.h"
#include "chat.h"
#include "sampling.h"

#include <algorithm>
#include <memory>

namespace {

// How one request's replies are read. Never changed once made, so threads can share it.
struct syntax {
    std::vector<common_chat_parser_params> parsers; // one, or that of calls and then that of a JSON answer
    common_chat_msg_delimiters             delimiters;
    const llama_vocab *                    vocab;
};

common_chat_templates_inputs read_inputs(const common_json & body) {
    common_chat_templates_inputs inputs;
    inputs.messages            = common_chat_msgs_parse_oaicompat(body.at("messages"));
    inputs.tools               = common_chat_tools_parse_oaicompat(body.value("tools", common_json()));
    inputs.tool_choice         = common_chat_tool_choice_parse_oaicompat(body.value("tool_choice", "auto"));
    inputs.parallel_tool_calls = body.value("parallel_tool_calls", false);
    inputs.reasoning_format    = common_reasoning_format_from_name(body.value("reasoning_format", "auto"));
    inputs.add_generation_prompt = body.value("add_generation_prompt", true);
    if (body.contains("continued")) {
        inputs.messages.push_back(common_chat_msgs_parse_oaicompat(common_json::array({ body.at("continued") })).at(0));
        inputs.continue_final_message = common_chat_continuation_parse(body.at("part"));
    }
    const auto kwargs = body.value("kwargs", common_json::object());
    inputs.enable_thinking = kwargs.value("enable_thinking", true);
    for (const auto & [name, value] : kwargs.items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

// A parser and its grammar start with the generation prompt. Some know only the one that follows a user's
// turn, though their template writes another after a tool's result (DeepSeek V3.2).
common_chat_params apply_once(
        const llama_vocab * vocab, const common_chat_templates * templates, const common_chat_templates_inputs & inputs) {
    auto form    = common_chat_templates_apply(templates, inputs);
    auto opening = common_chat_input_tokenize(vocab, form.generation_prompt);
    common_peg_parse_context context(opening.text, opening.tokens, COMMON_PEG_PARSE_FLAG_LENIENT);
    if (!form.parser.empty() && form.parser.parse(context).fail()) {
        auto after_user     = inputs;
        after_user.messages = { common_chat_msg() };
        after_user.messages[0].role    = "user";
        after_user.messages[0].content = "?";
        if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE) {
            after_user.messages.push_back(inputs.messages.back());
        }
        form.generation_prompt = common_chat_templates_apply(templates, after_user).generation_prompt;
    }
    return form;
}

common_json sampling_of(const common_chat_params & form) {
    return {
        { "generation_prompt", form.generation_prompt },
        { "reasoning_start", form.thinking_start_tag },
        { "reasoning_ends", form.thinking_end_tags },
    };
}

// How many of the reply's bytes its parser takes. Where it is not `final`, they may be the start of more.
size_t extent(const common_chat_input & reply, bool final, const common_chat_parser_params & params) {
    auto whole = reply;
    whole.prepend(params.generation_prompt);
    const auto flags = COMMON_PEG_PARSE_FLAG_LENIENT | (final ? COMMON_PEG_PARSE_FLAG_COMPLETE : COMMON_PEG_PARSE_FLAG_NONE);
    common_peg_parse_context context(whole.text, whole.tokens, flags);
    const size_t opening = params.generation_prompt.size();
    return std::max(params.parser.parse(context).end, opening) - opening;
}

// What could be read of a reply that breaks its format, with the rest as content.
common_chat_msg salvage(const common_chat_input & reply, const common_chat_parser_params & params) {
    const size_t good = extent(reply, /* final = */ false, params);

    common_chat_msg message;
    try {
        message = common_chat_parse(reply.substr(0, good), /* is_partial = */ false, params);
    } catch (const std::runtime_error &) {
        // Nothing could be read.
    }
    message.content += message.empty() ? reply.text : reply.text.substr(good);
    return message;
}

// Some parsers succeed without reaching the end: after a call, or before one that is broken or cut short.
common_chat_msg parse_to_the_end(
        const llama_vocab * vocab, const common_chat_input & reply, const common_chat_parser_params & params) {
    auto         message = common_chat_parse(reply, /* is_partial = */ false, params);
    const size_t read    = params.parser.empty() ? reply.size() : extent(reply, /* final = */ true, params);
    std::string  rest;
    bool         shown = true;
    for (size_t at = read; at < reply.size(); at++) {
        shown = reply.tokens[at] == -1 ? shown : !llama_vocab_is_control(vocab, reply.tokens[at]);
        rest.append(shown, reply.text[at]);
    }
    if (string_strip(rest).empty()) {
        return message;
    }
    if (extent(reply, /* final = */ false, params) == reply.size()) {
        if (auto cut = common_chat_parse(reply, /* is_partial = */ true, params); cut.tool_calls.size() > message.tool_calls.size()) {
            return cut;
        }
    }
    message.content += rest;
    return message;
}

common_chat_msg parse(
        const llama_vocab * vocab, const common_chat_input & reply, bool final, const common_chat_parser_params & params) {
    try {
        return final ? parse_to_the_end(vocab, reply, params) : common_chat_parse(reply, /* is_partial = */ true, params);
    } catch (const std::runtime_error &) {
        return final ? salvage(reply, params) : common_chat_msg();
    }
}

} // namespace

// The templates live as long as the process. An empty source takes the model's own.
EXPERTD_API const char * expertd_template_open(const llama_model * model, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        const auto * templates = common_chat_templates_init(model, body.at("source")).release();
        return common_json{
            { "templates", expertd::address(templates) },
            { "source", common_chat_templates_source(templates) },
            { "tool_use_source", common_chat_templates_source(templates, "tool_use") },
            { "caps", common_chat_templates_get_caps(templates) },
        };
    });
}

EXPERTD_API const char * expertd_template_apply(
        const llama_model * model, const common_chat_templates * templates, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        const auto * vocab = llama_model_get_vocab(model);
        const auto   apply = [&](const auto & inputs) { return apply_once(vocab, templates, inputs); };
        const auto   forms = expertd::forms_of(read_inputs(body), body, apply);
        const auto & main  = forms.back();

        auto result = std::make_unique<syntax>();
        common_params_sampling markers;
        for (const auto & form : forms) {
            auto & params = result->parsers.emplace_back(form);
            params.parser = form.parser;
            params.generation_prompt = common_chat_input_tokenize(vocab, form.generation_prompt);
            common_sampling_add_preserved_tokens(markers, vocab, form.preserved_tokens);
        }
        common_json described = common_json::array();
        for (size_t i = 0; i < forms.size() && (body.contains("json_schema") || !body.value("tools", common_json()).empty()); i++) {
            described.push_back(expertd::describe(forms[i], result->parsers[i].parser));
        }
        result->vocab      = vocab;
        result->delimiters = main.message_delimiters;
        result->delimiters.tokenize(vocab);
        return common_json{
            { "text", main.prompt.str() },
            { "sampling", sampling_of(main) },
            { "continues", body.contains("continued") },
            { "stop", main.additional_stops },
            { "markers", markers.preserved_tokens },
            { "forms", described },
            { "syntax", expertd::address(result.release()) },
        };
    });
}

EXPERTD_API const char * expertd_syntax_user_turns(const syntax * self, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        std::vector<size_t> starts;
        for (const auto & span : self->delimiters.split(body.at("tokens").get<llama_tokens>()).spans) {
            if (span.role == COMMON_CHAT_ROLE_USER) {
                starts.push_back(span.pos);
            }
        }
        return starts;
    });
}

// `tokens` has an entry for each byte of `text`: the token that starts there, or -1.
EXPERTD_API const char * expertd_syntax_parse(
        const syntax * self, const char * text, const llama_token * tokens, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        common_chat_input reply;
        reply.text.assign(text, body.at("size").get<size_t>());
        reply.tokens.assign(tokens, tokens + reply.size());

        common_chat_msg message;
        for (const auto & params : self->parsers) {
            if (message.tool_calls.empty()) {
                message = parse(self->vocab, reply, body.at("final").get<bool>(), params);
            }
        }
        common_json calls = common_json::array();
        for (const auto & call : message.tool_calls) {
            calls.push_back({ { "id", call.id }, { "name", call.name }, { "arguments", call.arguments } });
        }
        return common_json{ { "content", message.content }, { "reasoning", message.reasoning_content }, { "calls", calls } };
    });
}

EXPERTD_API void expertd_syntax_close(syntax * self) {
    delete self;
}
