#include "bridge/text/forms.h"

#include "bridge/reply.h"

#include <algorithm>
#include <map>

namespace {

using peg_id = common_peg_parser_id;

constexpr peg_id none = COMMON_PEG_INVALID_PARSER_ID;

// A format that knows of a required argument can tell sooner where a tool's name ends.
std::string stand_in(size_t tool, const common_json & parameters) {
    const std::string prefix = "expertd-" + std::to_string(tool) + "-";
    common_json       small  = { { "type", "object" }, { "properties", common_json::object() } };
    small["properties"][prefix + "text"] = common_json{ { "type", "string" } };
    small["properties"][prefix + "json"] = common_json{ { "type", "integer" } };
    if (parameters.contains("required") && parameters.at("required").is_array() && !parameters.at("required").empty()) {
        small["properties"][prefix + "required"] = common_json{ { "type", "integer" } };
        small["required"]                        = common_json::array({ prefix + "required" });
    }
    return small.dump();
}

// As `Node` in peg.py.
struct node {
    std::string         kind, text = "";
    std::vector<peg_id> children = {};
    int                 least = 0, most = 0;
};

struct describer {
    template <typename T> node operator()(const T &) { return { "sequence" }; } // these read nothing

    node operator()(const common_peg_literal_parser & p) { return { "literal", p.literal }; }
    node operator()(const common_peg_token_parser & p) { return { "token", p.piece, {}, p.token }; }
    node operator()(const common_peg_token_not_parser &) { throw std::logic_error("this call format excludes a token"); }
    node operator()(const common_peg_sequence_parser & p) { return { "sequence", "", p.children }; }
    node operator()(const common_peg_choice_parser & p) { return { "choice", "", p.children }; }
    node operator()(const common_peg_repetition_parser & p) { return { "repeat", "", { p.child }, p.min_count, p.max_count }; }
    node operator()(const common_peg_and_parser & p) { return { "and", "", { p.child } }; }
    node operator()(const common_peg_not_parser & p) { return { "not", "", { p.child } }; }
    node operator()(const common_peg_any_parser &) { return { "chars", "[\\s\\S]", {}, 1, 1 }; }
    node operator()(const common_peg_space_parser &) { return { "space" }; }
    node operator()(const common_peg_chars_parser & p) { return { "chars", p.pattern, {}, p.min_count, p.max_count }; }
    node operator()(const common_peg_string_parser & p) { return { "string", std::string(1, p.delimiter) }; }
    node operator()(const common_peg_atomic_parser & p) { return { "atomic", "", { p.child } }; }
    node operator()(const common_peg_tag_parser & p) { return { "tag", p.tag, { p.child } }; }
    node operator()(const common_peg_gbnf_parser & p) { return { "gbnf", p.grammar, { p.child } }; }

    node operator()(const common_peg_rule_parser & p) {
        return { p.trigger ? "trigger" : "rule", p.name, p.start == none ? std::vector{ p.child } : std::vector{ p.child, p.start } };
    }

    node operator()(const common_peg_schema_parser & p) {
        const auto * object = dynamic_cast<const common_chat_schema_object *>(p.node);
        return { "schema", object && !object->properties.empty() ? object->properties[0].name : "", { p.child } };
    }

    node operator()(const common_peg_until_parser & p) {
        if (p.include && (p.optional || p.branches.size() != 1 || p.branches[0].rest != none)) {
            throw std::logic_error("this call format branches at a delimiter");
        }
        if (p.include) {
            return { "through", "", { p.content, p.branches[0].delimiter } };
        }
        node until = { "until" };
        for (const auto & branch : p.branches) {
            until.children.push_back(branch.delimiter);
        }
        return until;
    }
};

// An `until` has its delimiter as its text here, and "json" is one of llama-common's rules for JSON.
common_peg_parser make(common_peg_parser_builder & p, const node & n) {
    const auto child = [&] { return common_peg_parser(n.children.at(0), p); };
    if (n.kind == "literal")  return p.literal(n.text);
    if (n.kind == "sequence") return p.sequence(n.children);
    if (n.kind == "choice")   return p.choice(n.children);
    if (n.kind == "repeat")   return p.repeat(child(), n.least, n.most);
    if (n.kind == "and")      return p.peek(child());
    if (n.kind == "not")      return p.negate(child());
    if (n.kind == "space")    return p.space();
    if (n.kind == "chars")    return p.chars(n.text, n.least, n.most);
    if (n.kind == "until")    return p.until(n.text);
    if (n.kind == "atomic")   return p.atomic(child());
    if (n.kind == "tag")      return p.tag(n.text, child());
    if (n.kind == "rule")     return p.sequence({ p.rule(n.text, child()) });
    if (n.kind == "json")     return p.sequence({ p.ref(n.text) });
    throw std::logic_error("a parser has no part of the kind " + n.kind);
}

// For a form whose prompt nobody reads. The rest of it depends on the history only through `opening`, the
// generation prompt, which the last round nearly always decides.
common_chat_params without_prompt(const common_chat_templates_inputs & inputs, const std::string & opening, const expertd::applier & apply) {
    auto       recent   = inputs;
    auto &     messages = recent.messages;
    const auto role_is  = [](const char * role) { return [=](const common_chat_msg & message) { return message.role == role; }; };
    const auto first    = std::find_if(messages.begin(), messages.end(), role_is("assistant"));
    const auto last     = std::find_if(messages.rbegin(), messages.rend(), role_is("assistant"));
    if (first != messages.end()) {
        messages.erase(first, std::prev(last.base()));
    }
    auto form = apply(recent);
    return form.generation_prompt == opening || messages.size() == inputs.messages.size() ? form : apply(inputs);
}

} // namespace

std::vector<common_chat_params> expertd::forms_of(common_chat_templates_inputs inputs, const common_json & body, const applier & apply) {
    const bool has_schema = body.contains("json_schema");
    if (!inputs.tools.empty()) {
        // The template gets these in place of the stand-ins.
        inputs.chat_template_kwargs.try_emplace("tools", body.at(body.contains("shown_tools") ? "shown_tools" : "tools").dump());
        if (has_schema) {
            inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_REQUIRED;
        }
    }
    for (size_t i = 0; i < inputs.tools.size(); i++) {
        inputs.tools[i].parameters = stand_in(i, common_json::parse(inputs.tools[i].parameters));
    }

    std::vector<common_chat_params> forms;
    if (has_schema) {
        auto answering        = inputs;
        answering.tool_choice = COMMON_CHAT_TOOL_CHOICE_AUTO;
        answering.json_schema = R"({"properties": {"expertd-answer": {}}})";
        forms.push_back(apply(answering));
    }
    const bool must_call = inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED;
    if (must_call || !has_schema) {
        forms.insert(forms.begin(), has_schema ? without_prompt(inputs, forms.back().generation_prompt, apply) : apply(inputs));
    }
    if (must_call && forms.front().grammar.empty()) {
        throw std::invalid_argument("this chat template cannot be made to call a tool");
    }
    return forms;
}

common_json expertd::describe(const common_chat_params & form, common_peg_arena & kept) {
    common_json nodes = common_json::array(), triggers = common_json::array();
    for (peg_id id = 0; id < kept.size(); id++) {
        const node n = std::visit(describer(), kept.get(id));
        nodes.push_back(common_json::array({ n.kind, n.text, n.children, n.least, n.most }));
    }
    for (const auto & trigger : form.grammar_triggers) {
        triggers.push_back(trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD ? regex_escape(trigger.value) : trigger.value);
    }
    return {
        { "address", address(&kept) },
        { "nodes", nodes },
        { "root", kept.empty() ? 0 : kept.root() },
        { "format", common_chat_format_name(form.format) },
        { "has_grammar", !form.grammar.empty() },
        { "triggers", form.grammar_lazy ? triggers : common_json::array() },
    };
}

// Grows the parser to `size` nodes, and puts each of `nodes` at its id. An arena cannot grow, so this fills a new one.
EXPERTD_API const char * expertd_parser_edit(common_peg_arena * parser, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        common_peg_parser_builder p(parser->tokens());
        for (size_t left = body.at("size").get<size_t>(); left > 0; left--) {
            p.eps();
        }
        p.json();
        std::map<peg_id, peg_id> made;
        for (const common_json & each : body.at("nodes")) {
            const node n = { each[1].get<std::string>(), each[2].get<std::string>(), each[3].get<std::vector<peg_id>>(),
                             each[4].get<int>(), each[5].get<int>() };
            made[each[0].get<peg_id>()] = make(p, n);
        }
        common_peg_arena edited = p.build();
        for (peg_id id = 0; id < parser->size(); id++) {
            edited.get(id) = std::move(parser->get(id));
        }
        for (const auto & [id, by] : made) {
            edited.get(id) = edited.get(by);
        }
        edited.set_root(parser->root());
        *parser = std::move(edited);
        return true;
    });
}
