#include "grammar/values.h"

#include "common.h"

#include <algorithm>

namespace expertd {

namespace {

constexpr size_t most_alternatives = 64;    // of a union, other than constants
constexpr size_t most_characters   = 2000;  // at one place in an enum
constexpr size_t most_repeats      = 30000; // a bound on a length takes a rule for each repetition

using string_schema = common_chat_schema_string;

bool has_form(const string_schema & node) {
    return !node.pattern.empty() || node.format != schema::FORMAT_NONE;
}

bool has_length(const string_schema & node) {
    return node.min_length > 0 || node.max_length >= 0;
}

// The sum of a pattern's counts, such as 5 for `a{2}b{1,3}`.
int repeats_in(const std::string & pattern) {
    int sum = 0, number = 0;
    for (const char c : pattern) {
        sum    = std::min<int>(sum + (c == '}' ? number : 0), most_repeats + 1);
        number = std::isdigit(uint8_t(c)) ? std::min<int>(number * 10 + c - '0', most_repeats) : 0;
    }
    return sum;
}

// As Python quotes it.
std::string single_quoted(const std::string & text) {
    const std::string json = common_json::make(text).dump();
    std::string       result = "'";
    for (size_t i = 1; i + 1 < json.size(); i++) {
        if (json[i] == '\\' && json[++i] != '"') {
            result += '\\';
        } else if (json[i] == '\'') {
            result += '\\';
        }
        result += json[i];
    }
    return result + "'";
}

const std::map<std::string, std::string> python_words = { { "true", "True" }, { "false", "False" }, { "null", "None" } };

} // namespace

gbnf value_rules::value(const schema & node, const std::string & path) {
    const schema * target = node.kind() == schema::KIND_REF ? node.as<common_chat_schema_ref>().target : &node;
    if (const auto known = named_.find(target); known != named_.end()) {
        return known->second;
    }
    return named_[target] = rules.rule(any_of(alternatives(*target), true, path));
}

gbnf value_rules::any_of(const alternatives & among, bool with_text, const std::string & path) {
    if (among.anything) {
        return anything();
    }
    if (among.others.size() + among.strings.size() > most_alternatives) {
        relax(path, "anyOf");
        return anything();
    }
    std::vector<gbnf>   ways;
    std::vector<branch> constants;
    for (const auto & constant : among.constants) {
        for (auto & each : spelled(constant)) {
            constants.push_back({ std::move(each), "" });
        }
    }
    if (!constants.empty()) {
        ways.push_back(rules.one_of(std::move(constants)));
    }
    if (with_text && among.has_text()) {
        ways.push_back(text(among, path));
    }
    for (const schema * node : among.others) {
        ways.push_back(single(*node, path));
    }
    if (ways.empty()) {
        throw std::invalid_argument("a `$ref` leads only to itself, so no grammar can hold it");
    }
    return rules.either(std::move(ways));
}

// It is named before it is written, because it may hold itself.
gbnf value_rules::single(const schema & node, const std::string & path) {
    if (node.kind() == schema::KIND_INTEGER || node.kind() == schema::KIND_NUMBER) {
        return scalar(node);
    }
    const auto [entry, is_new] = shapes_.try_emplace(&node, rules.fresh_name());
    const gbnf name            = entry->second;
    if (!is_new) {
        return name;
    }
    gbnf body;
    if (node.kind() == schema::KIND_ARRAY) {
        const auto & list    = node.as<common_chat_schema_array>();
        const bool   bounded = affords(list.min_items, list.max_items, path, "minItems and maxItems");
        body = array(value(*list.items, path + "[]"), bounded ? list.min_items : 0, bounded ? list.max_items : -1);
    } else if (node.kind() == schema::KIND_TUPLE) {
        std::vector<gbnf> items;
        for (const auto & item : node.as<common_chat_schema_tuple>().items) {
            items.push_back(value(*item, path + "[]"));
        }
        body = R"("[" space )" + string_join(items, R"( "," space )") + R"( space "]")";
    } else if (const object_shape shape(node); shape.is_object) {
        body = object(shape, path);
    } else {
        relax(path, "allOf");
        body = anything();
    }
    return rules.builder.add_rule(name, body);
}

gbnf value_rules::object(const object_shape & shape, const std::string & path) {
    member_list list;
    list.separator = R"("," space)";
    const gbnf colon = style_ == spelling::gemma ? R"(":" space )" : R"(space ":" space )";
    for (const auto * property : shape.properties) {
        const gbnf rest = colon + value(*property->schema, path + "." + property->name);
        list.declared.push_back({ keys(property->name), rest, shape.required.count(property->name) > 0 });
    }
    if (order == member_order::schema && shape.properties.size() - shape.required.size() > rule_set::most_ordered) {
        relax(path, "order of properties");
    }
    if (shape.undeclared) {
        list.undeclared = other_key(shape.names()) + " " + colon + value(*shape.undeclared, path + ".*");
    }
    const bool is_empty = list.declared.empty() && list.undeclared.empty();
    return R"("{" space )" + (is_empty ? "" : rules.members(list, order) + " space") + R"( "}")";
}

gbnf value_rules::other_key(const std::vector<std::string> & taken) {
    if (style_ == spelling::gemma) {
        return rules.name_other_than(taken, ":}");
    }
    if (taken.empty()) {
        return any_string();
    }
    const auto quoted = [&](const std::string & quote) {
        return literal(quote) + " " + rules.name_other_than(taken, quote + "\\") + " " + literal(quote);
    };
    return style_ == spelling::python ? rules.either({ quoted("\""), quoted("'") }) : quoted("\"");
}

gbnf value_rules::array(const gbnf & item, int least, int most) {
    if (most == 0) {
        return R"("[" space "]")";
    }
    const std::string count = std::to_string(std::max(least - 1, 0)) + "," + (most < 0 ? "" : std::to_string(most - 1));
    const gbnf        more  = most == 1 ? "" : " " + rules.rule(R"("," space )" + item) + "{" + count + "}";
    return R"("[" space )" + rules.rule((least ? "" : "| ") + item + more + " space") + R"( "]")";
}

gbnf value_rules::text(const alternatives & among, const std::string & path) {
    if (style_ == spelling::gemma) {
        const gbnf inside = bare_text(among, path);
        return inside.empty() ? any_string() : gemma_quote + (" " + inside) + " " + gemma_quote;
    }
    std::vector<gbnf>   ways;
    std::vector<branch> branches;
    for (const auto & word : among.words) {
        for (auto & each : spelled(common_json::make(word))) {
            branches.push_back({ std::move(each), "" });
        }
    }
    if (!branches.empty()) {
        const gbnf tree = words(std::move(branches), path);
        ways.push_back(tree.empty() ? any_string() : tree);
    }
    for (const schema * node : among.strings) {
        const auto & string = node->as<string_schema>();
        const auto   key    = string_format("%d %d %d ", string.format, string.min_length, string.max_length) + string.pattern;
        if (has_form(string) && has_length(string)) {
            relax(path, "minLength and maxLength");
        }
        if (strings_.count(key)) {
            ways.push_back(strings_[key]);
        } else if (has_form(string) ? affords(0, repeats_in(string.pattern), path, "pattern") :
                   has_length(string) && affords(string.min_length, string.max_length, path, "minLength and maxLength")) {
            const bool in_either = style_ == spelling::python && has_form(string);
            const gbnf json      = scalar(string);
            ways.push_back(strings_[key] = in_either ? rules.either({ json, R"("'" )" + unquoted(string) + R"( "'")" }) : json);
        } else {
            ways.push_back(any_string());
        }
    }
    return rules.either(std::move(ways));
}

gbnf value_rules::bare_json(const alternatives & among, const std::string & path) {
    std::vector<gbnf> ways = { any_of(among, false, path) };
    for (const auto & [json, python] : python_words) {
        const auto is_it = [&json = json](const common_json & constant) { return constant.dump() == json; };
        if (among.anything || std::any_of(among.constants.begin(), among.constants.end(), is_it)) {
            ways.push_back(literal(python));
        }
    }
    return rules.either(std::move(ways));
}

gbnf value_rules::bare_text(const alternatives & among, const std::string & path) {
    if (among.strings.size() > most_alternatives) {
        relax(path, "anyOf");
        return "";
    }
    bool any_text = among.anything;
    for (const schema * node : among.strings) {
        const auto & string = node->as<string_schema>();
        // Only its closing tag ends such a text, and a count of characters could run over that.
        if (has_length(string)) {
            relax(path, "minLength and maxLength");
        }
        any_text = any_text || !has_form(string) || !affords(0, repeats_in(string.pattern), path, "pattern");
    }
    if (any_text) {
        return "";
    }
    std::vector<gbnf>   ways;
    std::vector<branch> branches;
    for (const auto & word : among.words) {
        branches.push_back({ word, "" });
    }
    if (!branches.empty() && ways.emplace_back(words(std::move(branches), path)).empty()) {
        return "";
    }
    for (const schema * node : among.strings) {
        ways.push_back(unquoted(*node));
    }
    return rules.either(std::move(ways));
}

// Empty if they are too many to enforce.
gbnf value_rules::words(std::vector<branch> branches, const std::string & path) {
    size_t     widest = 0;
    const gbnf tree   = rules.one_of(std::move(branches), &widest);
    if (widest <= most_characters) {
        return tree;
    }
    relax(path, "enum");
    return "";
}

gbnf value_rules::scalar(const schema & node) {
    return rules.builder.add_schema(rules.fresh_name(), node);
}

// llama-common's rule for a string with a pattern or a format, less its quotes.
gbnf value_rules::unquoted(const schema & node) {
    gbnf       body;
    const auto grammar = build_grammar([&](const auto & own) { body = own.add_schema(rules.fresh_name(), node); });
    std::map<std::string, gbnf> bodies;
    for (const auto & line : string_split(grammar, "\n")) {
        if (const size_t at = line.find(" ::= "); at != std::string::npos) {
            bodies[line.substr(0, at)] = line.substr(at + 5);
        }
    }
    while (auto alias = bodies.extract(body)) {
        body = alias.mapped();
    }
    for (const auto & [name, each] : bodies) {
        rules.builder.add_rule(name, each);
    }
    const size_t quote = gbnf_format_literal("\"").size();
    return rules.rule(body.substr(quote, body.size() - 2 * quote));
}

gbnf value_rules::any_string() {
    if (style_ == spelling::gemma) {
        return gemma_string;
    }
    if (style_ == spelling::json) {
        return scalar(string_schema());
    }
    // These may hold a line's end as it is.
    const auto quoted = [](const std::string & quote) {
        const gbnf escape = R"("\\" ([\\/bfnrt)" + quote + R"(] | "u" [0-9a-fA-F]{4}))";
        return literal(quote) + " ([^\\\\" + quote + "] | " + escape + ")* " + literal(quote);
    };
    return rules.either({ quoted("\""), quoted("'") });
}

gbnf value_rules::anything() {
    if (anything_.empty()) {
        anything_ = rules.fresh_name();
        const gbnf entry = rules.rule(other_key({}) + (style_ == spelling::gemma ? "" : " space") + R"( ":" space )" + anything_);
        std::vector<gbnf> ways = {
            any_string(),
            scalar(common_chat_schema_number()),
            array(anything_, 0, -1),
            R"("{" space ()" + entry + R"( ("," space )" + entry + R"()* space)? "}")",
        };
        for (const auto & word : python_words) {
            for (const auto & each : spelled(common_json::parse(word.first))) {
                ways.push_back(literal(each));
            }
        }
        rules.builder.add_rule(anything_, string_join(ways, " | "));
    }
    return anything_;
}

bool value_rules::affords(int least, int most, const std::string & path, const std::string & keyword) {
    const size_t repeats = std::max(least, most);
    if (repeats_ + repeats > most_repeats || (most >= 0 && least > most)) {
        relax(path, keyword);
        return false;
    }
    repeats_ += repeats;
    return true;
}

std::vector<std::string> value_rules::spelled(const common_json & constant) const {
    std::vector<std::string> ways = { constant.dump() };
    if (style_ == spelling::python && constant.is_string()) {
        ways.push_back(single_quoted(constant.get<std::string>()));
    } else if (style_ == spelling::python && python_words.count(ways[0])) {
        ways.push_back(python_words.at(ways[0]));
    }
    return ways;
}

std::vector<std::string> value_rules::keys(const std::string & name) const {
    const bool is_bare = style_ == spelling::gemma && !name.empty() && name.find_first_of(":}") == std::string::npos;
    return is_bare ? std::vector{ name } : spelled(common_json::make(name));
}

} // namespace expertd
