// The grammar of the values that a schema allows. llama-common writes the rules of strings and numbers. Its
// objects have one order and its enums are flat, so those are ours, and with them all that can hold one.

#pragma once

#include "grammar/rules.h"
#include "grammar/schemas.h"

#include <map>

namespace expertd {

enum class spelling { json, python, gemma };

// Rules that a Gemma parser's grammar must have.
inline constexpr const char * gemma_string = "gemma4-string";
inline constexpr const char * gemma_quote  = "gemma4-quote";

class value_rules {
  public:
    // `relaxed` gets each constraint that is left out, as "path: keyword".
    value_rules(rule_set & rules, spelling style, member_order order, std::vector<std::string> & relaxed) :
        rules(rules), order(order), style_(style), relaxed_(relaxed) {}

    rule_set &         rules;
    const member_order order;

    gbnf value(const schema & node, const std::string & path);
    gbnf any_of(const alternatives & among, bool with_text, const std::string & path);

    // What is not a string. Templates print a lone boolean or null as Python does, so that is allowed too.
    gbnf bare_json(const alternatives & among, const std::string & path);

    // Strings without quotes or escapes. Empty if they can be any text.
    gbnf bare_text(const alternatives & among, const std::string & path);

    void relax(const std::string & path, const std::string & keyword) { relaxed_.push_back(path + ": " + keyword); }

  private:
    gbnf single(const schema & node, const std::string & path);
    gbnf object(const object_shape & shape, const std::string & path);
    gbnf other_key(const std::vector<std::string> & taken);
    gbnf array(const gbnf & item, int least, int most);
    gbnf text(const alternatives & among, const std::string & path);
    gbnf words(std::vector<branch> branches, const std::string & path);
    gbnf scalar(const schema & node);
    gbnf unquoted(const schema & node);
    gbnf anything();
    gbnf any_string();
    bool affords(int least, int most, const std::string & path, const std::string & keyword);

    std::vector<std::string> spelled(const common_json & constant) const;
    std::vector<std::string> keys(const std::string & name) const;

    const spelling                 style_;
    std::vector<std::string> &     relaxed_;
    std::map<const schema *, gbnf> named_;
    std::map<const schema *, gbnf> shapes_;
    std::map<std::string, gbnf>    strings_;
    gbnf                           anything_;
    size_t                         repeats_ = 0;
};

} // namespace expertd
