#include "shortlist.h"

#include <algorithm>

namespace expertd {
namespace {

// Whether top-k runs, and nothing before it looks at more than one token's logit at a time.
bool cuts_by_top_k_first(const common_params_sampling & params) {
    const auto first = std::find_if(params.samplers.begin(), params.samplers.end(), [&](common_sampler_type type) {
        const bool idle = type == COMMON_SAMPLER_TYPE_TOP_N_SIGMA && params.top_n_sigma <= 0;
        return type != COMMON_SAMPLER_TYPE_PENALTIES && type != COMMON_SAMPLER_TYPE_DRY && !idle;
    });
    return first != params.samplers.end() && *first == COMMON_SAMPLER_TYPE_TOP_K && params.top_k > 0 && !params.mirostat;
}

// The `count` tokens with the highest logits, in no order.
void keep_highest(const float * logits, int32_t n_vocab, int32_t count, llama_tokens & best) {
    constexpr int32_t block     = 64;
    const auto        is_higher = [&](llama_token a, llama_token b) { return logits[a] > logits[b]; };
    for (llama_token token = 0; token < count; ++token) {
        best.push_back(token);
    }
    std::make_heap(best.begin(), best.end(), is_higher);
    for (llama_token first = count; first < n_vocab; first += block) {
        const llama_token end    = std::min(first + block, n_vocab);
        const float       lowest = logits[best.front()];
        int32_t           above  = 0; // counted with no branch, so that it is vectorized
        for (llama_token token = first; token < end; ++token) {
            above += logits[token] > lowest;
        }
        for (llama_token token = first; above > 0 && token < end; ++token) {
            if (is_higher(token, best.front())) {
                std::pop_heap(best.begin(), best.end(), is_higher);
                best.back() = token;
                std::push_heap(best.begin(), best.end(), is_higher);
            }
        }
    }
}

} // namespace

int32_t penalized_window(const common_params_sampling & params) {
    const bool repeats = params.penalty_repeat != 1 || params.penalty_freq != 0 || params.penalty_present != 0;
    return std::max(repeats ? params.penalty_last_n : 0, params.dry_multiplier != 0 ? params.dry_penalty_last_n : 0);
}

bool shortlist(const common_params_sampling & params, const llama_tokens & recent, llama_context * ctx, int index,
               std::vector<llama_token_data> & list) {
    // `recent` has the last `n_prev` tokens, or all there are.
    if (!cuts_by_top_k_first(params) || params.backend_sampling || penalized_window(params) > params.n_prev) {
        return false;
    }
    const llama_vocab * vocab   = llama_model_get_vocab(llama_get_model(ctx));
    const int32_t       n_vocab = llama_vocab_n_tokens(vocab);

    int32_t             n_suppressed = 0;
    const llama_token * suppressed   = llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
    llama_tokens        changed(suppressed, suppressed + n_suppressed);
    for (const llama_logit_bias & bias : params.logit_bias) {
        changed.push_back(bias.token);
    }
    // In a list that is not the whole vocabulary, llama.cpp searches for each bias, and finds only a token's first.
    const int64_t count = int64_t(params.top_k) + changed.size() + recent.size();
    if (count > std::min(longest_shortlist, n_vocab)) {
        return false;
    }
    std::sort(changed.begin(), changed.end());
    if (std::adjacent_find(changed.begin(), changed.end()) != changed.end()) {
        return false;
    }
    changed.insert(changed.end(), recent.begin(), recent.end());

    const float * logits = llama_get_logits_ith(ctx, index);
    llama_tokens  tokens;
    keep_highest(logits, n_vocab, count, tokens);
    std::copy_if(changed.begin(), changed.end(), std::back_inserter(tokens), [&](llama_token token) { return token >= 0 && token < n_vocab; });
    std::sort(tokens.begin(), tokens.end());
    tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
    list.clear();
    for (const llama_token token : tokens) {
        list.push_back({ token, logits[token], 0 });
    }
    return true;
}

} // namespace expertd
