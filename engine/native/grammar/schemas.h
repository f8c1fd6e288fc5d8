// What a schema allows, once its references, unions and sums are resolved.

#pragma once

#include "ggml.h" // json-schema.h asserts with it
#include "json-schema.h"

#include <set>

namespace expertd {

using schema = common_chat_schema;

// A schema with its references and unions resolved.
struct alternatives {
    explicit alternatives(const schema & node);

    std::vector<std::string>    words;     // the constants that are strings
    std::vector<common_json>    constants; // the others
    std::vector<const schema *> strings;
    std::vector<const schema *> others;
    bool                        anything = false;

    bool has_text() const { return anything || !words.empty() || !strings.empty(); }
    bool has_json() const { return anything || !constants.empty() || !others.empty(); }

    schema::type_set json_types() const;

  private:
    void add(const schema & node);
    void add(const common_json & constant);

    std::set<const schema *> seen_;
};

// An object's schema, or the sum of several under `allOf`.
struct object_shape {
    explicit object_shape(const schema & node);

    std::vector<const common_chat_schema_property *> properties;
    std::set<std::string>                            required;
    const schema *                                   undeclared = nullptr;
    bool                                             is_object  = false;

    std::vector<std::string> names() const;

  private:
    void add(const schema & node, bool holds);

    std::set<const schema *> seen_;
    std::set<std::string>    names_;
};

} // namespace expertd
