// llama-common's sampler, set up from the dictionary that engine/llama/sampler.py describes.

#include "bridge/reply.h"
#include "llama-cpp.h"
#include "sampling.h"
#include "sampling/shortlist.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace {

void read_reasoning(const common_json & request, const llama_vocab * vocab, common_params_sampling & params) {
    params.generation_prompt = request.value("generation_prompt", "");
    for (const auto & tag : request.value("reasoning_ends", std::vector<std::string>())) {
        params.reasoning_budget_end.push_back(common_tokenize(vocab, tag, false, true));
    }
    if (!params.reasoning_budget_end.empty()) {
        params.reasoning_budget_start  = common_tokenize(vocab, request.value("reasoning_start", ""), false, true);
        params.reasoning_budget_forced = params.reasoning_budget_end.front();
        params.reasoning_budget_tokens = request.value("reasoning_budget", -1);
    }
}

void read_samplers(const common_json & request, common_params_sampling & params) {
    const auto read = [&](const char * name, auto & field) { field = request.value(name, field); };
    read("seed",                  params.seed);
    read("temperature",           params.temp);
    read("dynatemp_range",        params.dynatemp_range);
    read("dynatemp_exponent",     params.dynatemp_exponent);
    read("top_k",                 params.top_k);
    read("top_p",                 params.top_p);
    read("min_p",                 params.min_p);
    read("min_keep",              params.min_keep);
    read("typical_p",             params.typ_p);
    read("top_n_sigma",           params.top_n_sigma);
    read("xtc_probability",       params.xtc_probability);
    read("xtc_threshold",         params.xtc_threshold);
    read("repeat_last_n",         params.penalty_last_n);
    read("repeat_penalty",        params.penalty_repeat);
    read("presence_penalty",      params.penalty_present);
    read("frequency_penalty",     params.penalty_freq);
    read("dry_multiplier",        params.dry_multiplier);
    read("dry_base",              params.dry_base);
    read("dry_allowed_length",    params.dry_allowed_length);
    read("dry_penalty_last_n",    params.dry_penalty_last_n);
    read("dry_sequence_breakers", params.dry_sequence_breakers);
    read("adaptive_target",       params.adaptive_target);
    read("adaptive_decay",        params.adaptive_decay);
    read("mirostat",              params.mirostat);
    read("mirostat_tau",          params.mirostat_tau);
    read("mirostat_eta",          params.mirostat_eta);
    if (params.mirostat < 0 || params.mirostat > 2) {
        throw std::invalid_argument("mirostat is 0, 1 or 2"); // llama-common would abort
    }
    if (request.contains("samplers")) {
        params.samplers = common_sampler_types_from_names(request.at("samplers").get<std::vector<std::string>>());
    }
    params.n_prev = std::min(expertd::penalized_window(params), expertd::longest_shortlist);
}

common_params_sampling read_params(const common_json & request, const llama_vocab * vocab) {
    common_params_sampling params;
    params.no_perf = true;
    read_samplers(request, params);
    for (const auto & pair : request.value("logit_bias", common_json::array())) {
        params.logit_bias.push_back({ pair[0].get<llama_token>(), pair[1].get<float>() });
    }
    if (request.value("ignore_eos", false)) {
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            if (llama_vocab_is_eog(vocab, token)) {
                params.logit_bias.push_back({ token, -INFINITY });
            }
        }
    }
    read_reasoning(request, vocab, params);
    return params;
}

// Each of DRY's breakers costs a scan of the vocabulary, so a request's choices copy the first one's.
llama_sampler * make_dry(const llama_vocab * vocab, const common_params_sampling & params, const std::vector<std::string> & breakers) {
    const auto wanted = std::tuple(vocab, params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_penalty_last_n, breakers);
    thread_local std::remove_const_t<decltype(wanted)> made_for;
    thread_local llama_sampler_ptr                     made;
    if (!made || made_for != wanted) {
        std::vector<const char *> texts;
        for (const std::string & breaker : breakers) {
            texts.push_back(breaker.c_str());
        }
        made.reset(llama_sampler_init_dry(vocab, params.dry_multiplier, params.dry_base, params.dry_allowed_length,
                                          params.dry_penalty_last_n, texts.data(), texts.size()));
        made_for = wanted;
    }
    return llama_sampler_clone(made.get());
}

common_sampler_ptr make_sampler(const llama_model * model, common_params_sampling params) {
    const std::vector<std::string> breakers = std::exchange(params.dry_sequence_breakers, {});
    common_sampler_ptr             sampler(common_sampler_init(model, params));
    llama_sampler *                chain = common_sampler_get(sampler.get());
    for (int left = llama_sampler_chain_n(chain); left > 0; left--) {
        llama_sampler *   next = llama_sampler_chain_remove(chain, 0);
        const std::string name = llama_sampler_name(next);
        if (name == "dry") {
            llama_sampler_free(std::exchange(next, make_dry(llama_model_get_vocab(model), params, breakers)));
        }
        // A token of probability 0 makes typical sampling's entropy NaN, and the others can choose one. So those are cut before each.
        if (name == "typical" || name == "xtc" || name == "adaptive-p") {
            llama_sampler_chain_add(chain, llama_sampler_init_min_p(1e-30f, 1));
        }
        llama_sampler_chain_add(chain, next);
    }
    return sampler;
}

// Holds the logits of the tokens that `mask` has no bit for at minus infinity, for as long as it lives.
class masked_logits {
  public:
    masked_logits(llama_context * context, int index, const uint32_t * mask) {
        const int32_t size = mask ? llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))) : 0;
        logits_            = llama_get_logits_ith(context, index);
        own_.assign(logits_, logits_ + size);
        for (int32_t first = 0; first < size; first += 32) {
            const int32_t count = std::min(32, size - first);
            if (mask[first / 32] == 0) {
                std::fill_n(logits_ + first, count, -INFINITY);
                continue;
            }
            for (uint32_t banned = ~mask[first / 32]; banned && __builtin_ctz(banned) < count; banned &= banned - 1) {
                logits_[first + __builtin_ctz(banned)] = -INFINITY;
            }
        }
    }

    ~masked_logits() { std::copy(own_.begin(), own_.end(), logits_); }

  private:
    float *                                       logits_;
    static inline thread_local std::vector<float> own_; // kept, since new memory costs more than the copy
};

} // namespace

EXPERTD_API const char * expertd_sampler_open(const llama_model * model, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        common_sampler_ptr sampler = make_sampler(model, read_params(body.at("sampling"), llama_model_get_vocab(model)));
        for (const llama_token token : body.at("history").get<llama_tokens>()) {
            common_sampler_accept(sampler.get(), token, /* is_generated = */ false);
        }
        return expertd::address(sampler.release());
    });
}

// Without JSON, since the device waits for it. On a failure it returns -1, and `error` lives until the next one.
// `mask` is null where every token is allowed.
EXPERTD_API llama_token expertd_sampler_sample(
        common_sampler * sampler, llama_context * context, int index, const uint32_t * mask, const char ** error) {
    try {
        const masked_logits allowed(context, index, mask);
        const llama_token   token = common_sampler_sample(sampler, context, index);
        const auto * candidates = common_sampler_get_candidates(sampler, /* do_sort = */ false);
        if (candidates->data[candidates->selected].logit == -INFINITY) {
            throw std::runtime_error("the grammar allows no token here");
        }
        common_sampler_accept(sampler, token, /* is_generated = */ true);
        return token;
    } catch (const std::exception & failure) {
        thread_local std::string text;
        *error = (text = failure.what()).c_str();
        return -1;
    }
}

EXPERTD_API void expertd_sampler_close(common_sampler * sampler) {
    common_sampler_free(sampler);
}
