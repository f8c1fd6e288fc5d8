#include "grammar/constraints.h"

#include "adapter/parser.h"
#include "common.h"

#include <algorithm>

namespace expertd {

namespace {

const std::string answer_path = "response";

std::string stand_in(const char * kind, size_t tool) {
    return "expertd-" + std::to_string(tool) + "-" + kind;
}

common_chat_schema_document_ptr parsed(const common_json & json) {
    return std::make_shared<const common_chat_schema_document>(common_chat_schema_from_json(json));
}

// Where a parser has the stand-ins.
struct places {
    std::map<std::string, peg_path> names;   // to an argument's name, by that name
    std::map<std::string, peg_path> objects; // to a JSON object, by its first property
    std::vector<peg_id>             unnamed; // sequences in which a call's arguments are any JSON

    explicit places(const common_peg_arena & arena) : arena_(arena), seen_(arena.size()) { visit(arena.root()); }

    // From the innermost list of arguments that holds this name.
    peg_path within_list(const std::string & name) const {
        const auto & path = names.at(name);
        const auto   list = std::find_if(path.rbegin(), path.rend(), [&](peg_id id) {
            const auto * loop = std::get_if<common_peg_repetition_parser>(&arena_.get(id));
            return (loop && loop->max_count < 0) || has_tag(arena_, id, peg_builder::TOOL_ARGS);
        });
        if (list == path.rend()) {
            throw std::logic_error("this call format has no list of arguments");
        }
        return { list.base() - 1, path.end() };
    }

  private:
    void visit(peg_id id) {
        if (seen_[id]) {
            return;
        }
        seen_[id] = true;
        path_.push_back(id);
        const auto & node = arena_.get(id);
        if (const auto * text = std::get_if<common_peg_literal_parser>(&node)) {
            if (string_starts_with(text->literal, "expertd-")) {
                names[text->literal] = path_;
            }
        } else if (const auto * value = std::get_if<common_peg_schema_parser>(&node)) {
            if (const object_shape shape(*value->node); !shape.properties.empty()) {
                objects[shape.properties[0]->name] = path_;
            }
        }
        for (const peg_id child : children_of(arena_, id)) {
            if (std::holds_alternative<common_peg_sequence_parser>(node) && is_any_json(child)) {
                unnamed.push_back(id);
            }
            visit(child);
        }
        path_.pop_back();
    }

    bool is_any_json(peg_id id) const {
        return has_tag(arena_, id, peg_builder::TOOL_ARGS) && arena_.has_rule("json-value") &&
               children_of(arena_, id)[0] == arena_.get_rule("json-value");
    }

    const common_peg_arena & arena_;
    std::vector<bool>        seen_;
    peg_path                 path_;
};

// Mistral writes `name[CALL_ID]id[ARGS]`, and llama-common expects `[ARGS]` straight after the name as well.
// This also holds the name back until the id has been read, since a call's first delta has both.
void mend_call_id(peg_builder & p, peg_id call) {
    auto &     arena   = arena_of(p);
    auto       parts   = children_of(arena, call);
    const auto text_of = [&](peg_id id) { return std::get_if<common_peg_literal_parser>(&arena.get(id)); };
    if (parts.size() < 3 || !std::holds_alternative<common_peg_repetition_parser>(arena.get(parts[1])) || !text_of(parts[2])) {
        return;
    }
    peg_id last = parts[0];
    while (!children_of(arena, last).empty()) {
        last = children_of(arena, last).back();
    }
    if (text_of(last) && text_of(last)->literal == text_of(parts[2])->literal) {
        text_of(last)->literal.clear();
        parts[2] = p.atomic(p.sequence(std::vector(parts.begin(), parts.begin() + 3)));
        arena.get(call) = common_peg_sequence_parser{ { parts.begin() + 2, parts.end() } };
    }
}

} // namespace

// A format that knows of a required argument can tell sooner where a tool's name ends.
constraints::constraints(std::vector<common_chat_tool> & tools, const std::set<std::string> & strict) {
    for (size_t i = 0; i < tools.size(); i++) {
        const auto parameters = parsed(common_json::parse(tools[i].parameters));
        tools_.push_back({ tools[i].name, strict.count(tools[i].name) > 0, parameters });

        common_json small = { { "type", "object" }, { "properties", common_json::object() } };
        small["properties"][stand_in("text", i)] = common_json{ { "type", "string" } };
        small["properties"][stand_in("json", i)] = common_json{ { "type", "integer" } };
        if (!object_shape(*parameters->root).required.empty()) {
            small["properties"][stand_in("required", i)] = common_json{ { "type", "integer" } };
            small["required"] = common_json::array({ stand_in("required", i) });
        }
        tools[i].parameters = small.dump();
    }
}

std::string constraints::take_answer(const common_json & answer) {
    answer_ = parsed(answer);
    return string_format(R"({"type": "object", "properties": {"%s": {}}})", answer_name);
}

void constraints::restore(common_chat_params & form) {
    if (form.parser.empty()) {
        return;
    }
    peg_builder p;
    auto &      arena = arena_of(p) = std::move(form.parser);
    const auto  replace = [&](peg_id id, const peg & by) {
        if (auto * tag = std::get_if<common_peg_tag_parser>(&arena.get(id))) {
            tag->child = by.id();
        } else {
            arena.get(id) = common_peg_sequence_parser{ { by.id() } };
        }
    };
    const auto point = [&](peg_id id, const common_chat_schema_document_ptr & document) {
        auto & value = std::get<common_peg_schema_parser>(arena.get(id));
        value.doc    = document;
        value.node   = document->root.get();
    };

    const places found(arena);
    if (found.objects.count(answer_name)) {
        point(found.objects.at(answer_name).back(), answer_);
    }
    for (size_t i = 0; i < tools_.size(); i++) {
        const auto & parameters = tools_[i].parameters;
        const auto   held = [&](const peg & parser) { return p.schema(parser, "arguments", parameters, *parameters->root); };
        if (found.objects.count(stand_in("text", i))) {
            const peg_path & path = found.objects.at(stand_in("text", i));
            point(path.back(), parameters);
            mend_call_id(p, path.end()[-3]);
        }
        if (!found.names.count(stand_in("text", i))) {
            continue;
        }
        const auto to_text = found.within_list(stand_in("text", i));
        if (form.format == COMMON_CHAT_FORMAT_PEG_GEMMA4) {
            style_ = spelling::gemma;
            const peg quote = p.rule(gemma_quote, [&] { return p.token("<|\"|>"); });
            replace(to_text.front(), held(p.ref("gemma4-dict") + only_for_grammar(p, { quote })));
            continue;
        }
        if (i == 0) {
            const bool has_elements = form.format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3;
            syntax_ = has_elements ? element_syntax(p) : tagged_syntax(p, arena, to_text, found.within_list(stand_in("json", i)));
            style_  = syntax_->style();
        }
        replace(to_text.front(), held(syntax_->parser(p, *parameters->root)));

        // Outside the list, the required stand-in has a rule of its own.
        const auto required = found.names.find(stand_in("required", i));
        if (required != found.names.end() && !std::count(required->second.begin(), required->second.end(), to_text.front())) {
            const peg_id nothing = p.literal("");
            const auto   own     = std::find_if(required->second.rbegin(), required->second.rend(), [&](peg_id id) {
                return std::holds_alternative<common_peg_rule_parser>(arena.get(id));
            });
            std::get<common_peg_rule_parser>(arena.get(*own)).child = nothing;
        }
    }
    for (const peg_id sequence : found.unnamed) {
        restore_unnamed(p, sequence);
    }
    // LFM's grammar would let any name through, a tool's too, with any arguments.
    if (arena.has_rule("tool-undeclared")) {
        const peg_id rule  = arena.get_rule("tool-undeclared");
        const peg_id known = p.gbnf(peg(children_of(arena, rule)[0], p), "tool-0");
        std::get<common_peg_rule_parser>(arena.get(rule)).child = known;
    }
    form.parser = p.build();
}

// Inkling's parser has one place for the name and the arguments of every tool. This makes it a choice.
void constraints::restore_unnamed(peg_builder & p, peg_id sequence) {
    auto &     arena   = arena_of(p);
    auto       parts   = children_of(arena, sequence);
    const auto is_name = [&](peg_id id) {
        const auto inside = children_of(arena, id);
        return inside.size() == 1 && has_tag(arena, inside[0], peg_builder::TOOL_NAME);
    };
    const auto name = std::find_if(parts.begin(), parts.end(), is_name);
    const auto args = std::find_if(name, parts.end(), [&](peg_id id) { return has_tag(arena, id, peg_builder::TOOL_ARGS); });
    if (args == parts.end()) {
        return;
    }
    const auto * literal = std::get_if<common_peg_literal_parser>(&arena.get(children_of(arena, children_of(arena, *name)[0])[0]));
    const std::string only = literal ? '"' + literal->literal + '"' : "";

    std::vector<peg> ways;
    for (const auto & tool : tools_) {
        const std::string quoted = common_json::make(tool.name).dump();
        if (only.empty() || only == quoted) {
            const peg called = p.tool_name(p.literal(quoted.substr(1, quoted.size() - 2)));
            ways.push_back(p.atomic(called + p.sequence(std::vector(name + 1, args))) +
                           p.tool_args(p.schema(p.json(), "arguments", tool.parameters, *tool.parameters->root)));
        }
    }
    *name = p.choice(ways);
    parts.erase(name + 1, args + 1);
    arena.get(sequence) = common_peg_sequence_parser{ parts };
}

std::string constraints::grammar(const std::vector<const common_peg_arena *> & parsers, bool lazy) {
    std::map<const schema *, const tool *> owners;
    for (const auto & each : tools_) {
        owners[each.parameters->root.get()] = &each;
    }
    return build_grammar([&](const common_grammar_builder & builder) {
        rule_set    rules(builder);
        value_rules answers(rules, spelling::json, member_order::schema, relaxed);
        value_rules usual(rules, style_, member_order::any, relaxed);
        value_rules strict(rules, style_, member_order::any_strict, relaxed);

        std::map<const schema *, gbnf> written;
        std::vector<std::string>       roots;
        common_grammar_builder         ours;
        ours.add_rule = [&](const std::string & name, const std::string & rule) {
            return name == "root" ? roots.emplace_back(builder.add_rule("reply", rule)) : builder.add_rule(name, rule);
        };
        ours.add_schema = [&](const std::string &, const schema & node) {
            const auto owner = owners.find(&node);
            if (owner == owners.end()) {
                return answers.value(node, answer_path);
            }
            gbnf & rule = written[&node];
            if (rule.empty()) {
                const tool &  its    = *owner->second;
                value_rules & values = its.strict ? strict : usual;
                rule = syntax_ ? rules.rule(syntax_->grammar(values, node, its.name)) : values.value(node, its.name);
            }
            return rule;
        };
        for (const auto * parser : parsers) {
            parser->build_grammar(ours, lazy);
        }
        builder.add_rule("root", string_join(roots, " | "));
    });
}

std::string answer_grammar(const common_json & answer, std::vector<std::string> & relaxed) {
    const auto document = parsed(answer);
    return build_grammar([&](const common_grammar_builder & builder) {
        rule_set rules(builder);
        builder.add_rule("root", value_rules(rules, spelling::json, member_order::schema, relaxed).value(*document->root, answer_path));
    });
}

} // namespace expertd
