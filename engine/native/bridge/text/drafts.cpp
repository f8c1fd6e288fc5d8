// Speculative decoding, for engine/worker/drafts/drafter.py. It proposes tokens; Python verifies them.

#include "adapter/context.h"
#include "adapter/rollback.h"
#include "bridge/reply.h"
#include "cache/context/runtime.h"
#include "cache/policy/policy.h"
#include "draft_source.h"
#include "llama-model.h"
#include "llama-moe-cache.h"

#include <algorithm>
#include <list>
#include <memory>

using expertd::reply;

namespace {

int n_vocab(const llama_context * context) {
    return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

// An n-gram drafter remembers the texts that it has seen, so each owner has one of its own.
class ngram_drafters {
  public:
    using shared = std::shared_ptr<common_speculative>;

    ngram_drafters(const common_params_speculative & params, uint32_t n_sequences) : params(params), n_sequences(n_sequences) {}

    // Null without n-grams.
    shared of(const std::string & owner) {
        if (params.types.empty()) {
            return nullptr;
        }
        const auto found = std::find_if(recent.begin(), recent.end(), [&](const auto & each) { return each.first == owner; });
        if (found == recent.end()) {
            recent.emplace_front(owner, shared(common_speculative_init(params, n_sequences), common_speculative_free));
            recent.resize(std::min(recent.size(), OWNERS_KEPT));
        } else {
            recent.splice(recent.begin(), recent, found);
        }
        return recent.front().second;
    }

  private:
    static constexpr size_t OWNERS_KEPT = 8; // ngram-mod's table takes 16 MiB

    common_params_speculative                 params;
    uint32_t                                  n_sequences;
    std::list<std::pair<std::string, shared>> recent;
};

struct sequence_state {
    llama_tokens           history; // every token but the last
    ngram_drafters::shared ngrams;  // its owner's
};

// Told the probability of a stream's latest guess, it says how long the draft should be. Less than it is drops that guess.
using judge = int (*)(llama_seq_id, float);

struct drafter {
    std::unique_ptr<expertd::draft_source> source; // null where only n-grams draft
    ngram_drafters                         ngrams;
    std::vector<sequence_state>            sequences;
    int                                    n_shared; // tokens that both models know: a vocabulary's padding may differ

    llama_token known(llama_token token) const { return token < n_shared ? token : 0; }

    void read_stream(const common_json & stream, llama_tokens & draft, common_speculative_draft_params & params) const {
        params.n_max   = stream.at("length").get<int>();
        params.pos0    = stream.at("position").get<int>();
        params.id_last = stream.at("last").get<llama_token>();
        params.prompt  = &sequences.at(stream.at("sequence").get<int>()).history;
        params.result  = &draft;
    }
};

common_params_speculative read_params(const common_json & args, const char * types) {
    common_params_speculative params;
    params.types       = common_speculative_types_from_names(args.at(types).get<std::vector<std::string>>());
    params.draft.n_max = args.at("n_max").get<int>();
    params.draft.n_min = 0;
    params.draft.p_min = args.at("p_min").get<float>();
    // ngram-mod empties its table when little of what it drafts is accepted, so it drafts no more than is used.
    params.ngram_mod.n_max = params.ngram_mod.n_min = args.at("longest").get<int>();
    if (const int size = args.at("ngram_size").get<int>()) {
        params.ngram_mod.n_match = size;
        for (auto * map : { &params.ngram_simple, &params.ngram_map_k, &params.ngram_map_k4v }) {
            map->size_n = size;
            map->size_m = std::max(map->size_m, map->size_n);
        }
    }
    return params;
}

bool has_tensor(const llama_model * model, const std::string & part) {
    return std::any_of(model->tensors_by_name.begin(), model->tensors_by_name.end(),
                       [&](const auto & named) { return named.first.find(part) != std::string::npos; });
}

// Whether the layers that an EAGLE3 or DFlash head reads exist and are as wide as it takes them to be.
bool fits_layers(const llama_model * target, const llama_model * head) {
    const auto & layers  = head->target_layer_ids;
    const int    end     = llama_model_n_layer(target) + (head->arch == LLM_ARCH_EAGLE3); // it may read the last one's output
    const bool   borrows = head->tok_embd == nullptr || head->output == nullptr;
    return head->hparams.n_embd_inp_enc() == layers.size() * llama_model_n_embd(target) &&
           std::all_of(layers.begin(), layers.end(), [&](int layer) { return 0 <= layer && layer < end; }) &&
           (!borrows || (llama_model_n_embd(head) == llama_model_n_embd(target) && head->vocab.n_tokens() == target->vocab.n_tokens()));
}

std::unique_ptr<expertd::draft_source> open_source(llama_context * target, llama_context * source, common_params_speculative params) {
    const bool is_head = params.types.at(0) == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    const bool is_plain_head = is_head && llama_model_n_layer_nextn(llama_get_model(source)) == 1 && llama_get_ctx_other(source) != target;
    if (is_plain_head || params.types[0] == COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE) {
        return expertd::make_lazy_source(target, source, is_head);
    }
    params.draft.ctx_tgt = target;
    params.draft.ctx_dft = source;
    return expertd::make_eager_source(params);
}

} // namespace

// What `source` could draft with for `target`. They may be one model, and need no data.
EXPERTD_API const char * expertd_drafts_describe(const llama_model * target, const llama_model * source, const char * request) {
    return reply(request, [&](const common_json &) {
        return common_json::object({
            { "architecture", source->arch_name() },
            { "fits_layers", fits_layers(target, source) },
            { "has_layers", has_tensor(source, "blk.0.") },
            { "has_head", has_tensor(source, ".nextn.") },
            { "same_width", llama_model_n_embd_out(source) == llama_model_n_embd_out(target) },
            { "same_vocabulary", source == target || common_speculative_are_compatible(target, source) },
        });
    });
}

// `source` is null where only n-grams draft. Like the contexts, the drafter lasts until the process ends.
EXPERTD_API const char * expertd_drafts_open(llama_context * target, llama_context * source, const char * request) {
    return reply(request, [&](const common_json & args) {
        const uint32_t n_sequences = llama_n_seq_max(target);
        return expertd::address(new drafter{
            source ? open_source(target, source, read_params(args, "model_types")) : nullptr,
            ngram_drafters(read_params(args, "ngram_types"), n_sequences),
            std::vector<sequence_state>(n_sequences),
            std::min(n_vocab(target), n_vocab(source ? source : target)),
        });
    });
}

EXPERTD_API int expertd_drafts_most_in_batch(const llama_context * target) { return expertd::most_drafted(*target); }

// Each stream brings its history from `start` on. A start of 0 begins a new text.
EXPERTD_API const char * expertd_drafts_from_ngrams(drafter * self, const char * request) {
    return reply(request, [&](const common_json & args) {
        common_json drafts = common_json::array();
        for (const common_json & stream : args.at("streams")) {
            const int        sequence = stream.at("sequence").get<int>();
            const int        start    = stream.at("start").get<int>();
            const auto       added    = stream.at("history").get<llama_tokens>();
            sequence_state & state    = self->sequences.at(sequence);
            state.history.resize(start);
            state.history.insert(state.history.end(), added.begin(), added.end());
            if (start == 0) {
                state.ngrams = self->ngrams.of(stream.at("owner").get<std::string>());
                common_speculative_begin(state.ngrams.get(), sequence, state.history);
            }
            llama_tokens draft;
            auto &       params = common_speculative_get_draft_params(state.ngrams.get(), sequence);
            self->read_stream(stream, draft, params);
            params.drafting = true;
            common_speculative_draft(state.ngrams.get());
            drafts.push_back(draft);
        }
        return drafts;
    });
}

EXPERTD_API void expertd_drafts_accept_ngrams(drafter * self, int sequence, int n_accepted) {
    common_speculative_accept(self->sequences[sequence].ngrams.get(), sequence, n_accepted);
}

EXPERTD_API const char * expertd_drafts_from_source(drafter * self, judge wanted_length, const char * request) {
    return reply(request, [&](const common_json & args) {
        const size_t                                 n_streams = args.at("streams").size();
        std::vector<llama_tokens>                    drafts(n_streams);
        std::vector<common_speculative_draft_params> wanted(n_streams);
        expertd::draft_requests                      requests;
        for (const common_json & stream : args.at("streams")) {
            const int sequence = stream.at("sequence").get<int>();
            auto &    params   = wanted[requests.size()];
            self->read_stream(stream, drafts[requests.size()], params);
            params.id_last = self->known(params.id_last);
            params.keeps   = [&params, sequence, wanted_length](float probability) {
                params.n_max = wanted_length(sequence, probability);
                return int(params.result->size()) < params.n_max;
            };
            requests.emplace_back(sequence, &params);
        }
        self->source->draft(requests);

        common_json result = common_json::array();
        for (llama_tokens & draft : drafts) {
            draft.erase(std::find_if(draft.begin(), draft.end(), [&](llama_token token) { return token >= self->n_shared; }), draft.end());
            result.push_back(draft);
        }
        return result;
    });
}

// The model's last batch, entry for entry.
EXPERTD_API const char * expertd_drafts_follow(drafter * self, const char * request) {
    return reply(request, [&](const common_json & args) {
        std::vector<expertd::followed_chunk> chunks;
        for (const common_json & chunk : args.at("chunks")) {
            auto tokens = chunk.at("tokens").get<llama_tokens>();
            std::transform(tokens.begin(), tokens.end(), tokens.begin(), [&](llama_token token) { return self->known(token); });
            chunks.push_back({ chunk.at("sequence").get<int>(), chunk.at("start").get<int>(), std::move(tokens), chunk.at("drafted").get<int>(),
                               chunk.at("rejected").get<int>(), chunk.at("outputs").get<int>(), chunk.at("continues").get<bool>() });
        }
        self->source->follow(chunks);
        return nullptr;
    });
}

EXPERTD_API void expertd_drafts_catch_up(drafter * self, int sequence) { self->source->catch_up(sequence); }

EXPERTD_API void expertd_drafts_forget(drafter * self, int sequence, int from) { self->source->forget(sequence, from); }

// Before and after the model runs a batch that has drafts. There is a bit for each of its tokens.
EXPERTD_API void expertd_drafts_begin_batch(llama_context * target, int32_t n_tokens, uint32_t drafted, uint32_t padding) {
    expertd::runtime_of(*target).rows = { n_tokens, drafted, padding };
    expertd::runtime_of(*target).meter.begin_drafts();
}

// `classlru` knows nothing of drafts, and depends on the order of a lookup's tokens.
EXPERTD_API void expertd_drafts_end_batch(llama_context * target, int32_t n_tokens, uint32_t drafted, uint32_t accepted) {
    expertd::expert_runtime & runtime = expertd::runtime_of(*target);
    expertd::cache_policy *   policy  = expertd::cache_of(*target) ? expertd::cache_of(*target)->policy() : nullptr;
    runtime.rows                      = {};
    if (policy) {
        policy->confirm(accepted);
    }
    if (!policy || policy->settings().by_value()) {
        runtime.meter.end_drafts(n_tokens, drafted, accepted);
    }
}
