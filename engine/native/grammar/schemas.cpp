#include "grammar/schemas.h"

namespace expertd {

alternatives::alternatives(const schema & node) {
    add(node);
}

void alternatives::add(const common_json & constant) {
    if (constant.is_string()) {
        words.push_back(constant.get<std::string>());
    } else {
        constants.push_back(constant);
    }
}

void alternatives::add(const schema & node) {
    if (!seen_.insert(&node).second) {
        return;
    }
    switch (node.kind()) {
        case schema::KIND_ANY:
            anything = true;
            break;
        case schema::KIND_REF:
            add(*node.as<common_chat_schema_ref>().target);
            break;
        case schema::KIND_ANY_OF:
            for (const auto & child : node.as<common_chat_schema_any_of>().children) {
                add(*child);
            }
            break;
        case schema::KIND_CONST:
            add(node.as<common_chat_schema_const>().value);
            break;
        case schema::KIND_ENUM:
            for (const auto & constant : node.as<common_chat_schema_enum>().values) {
                add(constant);
            }
            break;
        case schema::KIND_BOOLEAN:
            add(common_json::make(true));
            add(common_json::make(false));
            break;
        case schema::KIND_NULL:
            add(common_json());
            break;
        case schema::KIND_STRING:
            strings.push_back(&node);
            break;
        default:
            others.push_back(&node);
    }
}

schema::type_set alternatives::json_types() const {
    schema::type_set types = anything ? schema::type_set::all() : schema::type_set();
    for (const schema * node : others) {
        types |= node->value_types();
    }
    for (const auto & constant : constants) {
        types |= common_chat_schema_const(constant).value_types();
    }
    return types;
}

object_shape::object_shape(const schema & node) {
    add(node, true);
}

// A branch of a union adds its properties as optional ones.
void object_shape::add(const schema & node, bool holds) {
    if (!seen_.insert(&node).second) {
        return;
    }
    if (node.kind() == schema::KIND_REF) {
        add(*node.as<common_chat_schema_ref>().target, holds);
    } else if (node.kind() == schema::KIND_ALL_OF) {
        for (const auto & child : node.as<common_chat_schema_all_of>().children) {
            add(*child, holds);
        }
    } else if (node.kind() == schema::KIND_ANY_OF) {
        for (const auto & child : node.as<common_chat_schema_any_of>().children) {
            add(*child, false);
        }
    } else if (node.kind() == schema::KIND_OBJECT) {
        const auto & object = node.as<common_chat_schema_object>();
        for (const auto & property : object.properties) {
            if (names_.insert(property.name).second) {
                properties.push_back(&property);
            }
            if (holds && property.required) {
                required.insert(property.name);
            }
        }
        undeclared = undeclared ? undeclared : object.additional_properties.get();
        is_object  = true;
    }
}

std::vector<std::string> object_shape::names() const {
    return { names_.begin(), names_.end() };
}

} // namespace expertd
