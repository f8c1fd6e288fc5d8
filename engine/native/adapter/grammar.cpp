// Compiled in place of llama-grammar.cpp, whose static functions it calls.

#include "grammar.h"

#include "llama-grammar.cpp"

#include <unordered_map>

namespace expertd {

llama_grammar_candidates rejected_tokens(
        const llama_grammar_rules & rules, const llama_grammar_stacks & stacks, const llama_grammar_candidates & tokens) {
    constexpr size_t few = 16;
    if (stacks.empty()) {
        return tokens;
    }
    if (stacks.size() <= few || tokens.size() <= 1) {
        return llama_grammar_reject_candidates(rules, stacks, tokens);
    }

    struct group {
        std::vector<const llama_grammar_stack *> stacks;
        llama_grammar_candidates                 tokens; // each past its first character
    };
    std::unordered_map<uint32_t, group> groups;
    llama_grammar_stacks                others;
    for (const auto & stack : stacks) {
        const auto * top = stack.empty() ? nullptr : stack.back();
        if (top && top->type == LLAMA_GRETYPE_CHAR && top[1].type != LLAMA_GRETYPE_CHAR_ALT &&
            top[1].type != LLAMA_GRETYPE_CHAR_RNG_UPPER) {
            groups[top->value].stacks.push_back(&stack);
        } else {
            others.push_back(stack);
        }
    }

    llama_grammar_candidates rejected, unusual;
    for (auto token : tokens) {
        const auto found = groups.find(*token.code_points);
        if (token.opaque || *token.code_points == 0) {
            unusual.push_back(token);
        } else if (found == groups.end()) {
            rejected.push_back(token);
        } else if (*++token.code_points != 0 || token.partial_utf8.n_remain != 0) {
            found->second.tokens.push_back(token);
        }
    }
    for (const auto & [character, each] : groups) {
        llama_grammar_stacks next;
        for (size_t i = 0; i < each.stacks.size() && !each.tokens.empty(); i++) {
            llama_grammar_stack rest = *each.stacks[i];
            if (llama_grammar_is_end_of_sequence(++rest.back())) {
                rest.pop_back();
            }
            llama_grammar_stacks opened;
            llama_grammar_advance_stack(rules, rest, opened);
            for (auto & stack : opened) {
                // The rest of a token can match only characters.
                if (!stack.empty() && stack.back()->type != LLAMA_GRETYPE_TOKEN && stack.back()->type != LLAMA_GRETYPE_TOKEN_NOT) {
                    next.push_back(std::move(stack));
                }
            }
        }
        for (auto token : rejected_tokens(rules, next, each.tokens)) {
            token.code_points--;
            rejected.push_back(token);
        }
    }

    if (!others.empty()) {
        rejected = llama_grammar_reject_candidates(rules, others, rejected);
    }
    unusual = llama_grammar_reject_candidates(rules, stacks, unusual);
    rejected.insert(rejected.end(), unusual.begin(), unusual.end());
    return rejected;
}

} // namespace expertd
