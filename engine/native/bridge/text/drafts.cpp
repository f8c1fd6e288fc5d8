// llama-common's speculative decoding, for engine/worker/drafts/drafter.py. It proposes tokens; Python verifies them.

#include "bridge/reply.h"
#include "llama-model.h"
#include "speculative.h"

#include <algorithm>
#include <list>
#include <memory>
#include <stdexcept>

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
    llama_tokens           draft;
    ngram_drafters::shared ngrams;  // its owner's
    bool                   from_ngrams = false;
};

struct drafter {
    common_speculative_ptr      model; // a draft model's or a head's; null where only n-grams draft
    ngram_drafters              ngrams;
    std::vector<sequence_state> sequences;
    int                         n_shared; // tokens that both models know: a vocabulary's padding may differ
    llama_context *             eagle;    // the draft context, if it is EAGLE3's

    llama_token known(llama_token token) const { return token < n_shared ? token : 0; }

    // Has the stream take part in the next `common_speculative_draft` of `source`.
    void enter(common_speculative * source, const common_json & stream) {
        const int sequence = stream.at("sequence").get<int>();
        auto &    params   = common_speculative_get_draft_params(source, sequence);
        params.drafting    = true;
        params.n_max       = stream.at("length").get<int>();
        params.pos0        = sequences[sequence].history.size();
        params.id_last     = known(stream.at("last").get<llama_token>());
        params.prompt      = &sequences[sequence].history;
        params.result      = &sequences[sequence].draft;
    }
};

common_params_speculative read_params(const common_json & args, const char * types) {
    common_params_speculative params;
    params.types       = common_speculative_types_from_names(args.at(types).get<std::vector<std::string>>());
    params.draft.n_max = args.at("n_max").get<int>();
    params.draft.n_min = args.at("n_min").get<int>();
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

// EAGLE3 writes a position only once it sees the next token, so a text that comes back may lack its last
// one. llama.cpp allows no gap, and one position of zeros costs a draft little.
void fill_gap(llama_context * head, int sequence, llama_pos start, llama_token token) {
    if (llama_memory_seq_pos_max(llama_get_memory(head), sequence) == start - 2) {
        const std::vector<float> zeros(llama_model_n_embd(llama_get_model(head)));
        common_batch             batch(head);
        batch.set_embd(batch.add(token, start - 1, sequence, /* output = */ false), { zeros.data(), 1, zeros.size() });
        if (llama_process(head, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
            throw std::runtime_error("the draft context could not resume a text");
        }
    }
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
        common_params_speculative params = read_params(args, "model_types");
        params.draft.ctx_tgt             = target;
        params.draft.ctx_dft             = source;
        const uint32_t n_sequences       = llama_n_seq_max(target);
        return expertd::address(new drafter{
            common_speculative_ptr(source ? common_speculative_init(params, n_sequences) : nullptr),
            ngram_drafters(read_params(args, "ngram_types"), n_sequences),
            std::vector<sequence_state>(n_sequences),
            std::min(n_vocab(target), n_vocab(source ? source : target)),
            source && llama_get_model(source)->arch == LLM_ARCH_EAGLE3 ? source : nullptr,
        });
    });
}

// Each stream brings its history from `start` on. A start of 0 begins a new text. N-grams go first.
EXPERTD_API const char * expertd_drafts_propose(drafter * self, const char * request) {
    return reply(request, [&](const common_json & args) {
        for (const common_json & stream : args.at("streams")) {
            const int        sequence = stream.at("sequence").get<int>();
            const int        start    = stream.at("start").get<int>();
            const auto       added    = stream.at("history").get<llama_tokens>();
            sequence_state & state    = self->sequences.at(sequence);
            state.history.resize(start);
            state.history.insert(state.history.end(), added.begin(), added.end());
            state.draft.clear();
            if (start == 0) {
                state.ngrams = self->ngrams.of(stream.at("owner").get<std::string>());
                common_speculative_begin(state.ngrams.get(), sequence, state.history);
                common_speculative_begin(self->model.get(), sequence, state.history);
            }
            if (state.ngrams) {
                self->enter(state.ngrams.get(), stream);
                common_speculative_draft(state.ngrams.get());
            }
            state.from_ngrams = !state.draft.empty();
            if (self->model && !state.from_ngrams) {
                self->enter(self->model.get(), stream);
            }
        }
        common_speculative_draft(self->model.get());

        common_json drafts = common_json::array();
        for (const common_json & stream : args.at("streams")) {
            llama_tokens & draft = self->sequences[stream.at("sequence").get<int>()].draft;
            draft.erase(std::find_if(draft.begin(), draft.end(), [&](llama_token token) { return token >= self->n_shared; }), draft.end());
            drafts.push_back(draft);
        }
        return drafts;
    });
}

// Runs the target's last batch, entry for entry, through the draft context.
EXPERTD_API const char * expertd_drafts_follow(drafter * self, const char * request) {
    return reply(request, [&](const common_json & args) {
        common_batch batch;
        for (const common_json & chunk : args.at("chunks")) {
            llama_pos  position = chunk.at("start").get<int>();
            const int  sequence = chunk.at("sequence").get<int>();
            const auto tokens   = chunk.at("tokens").get<llama_tokens>();
            if (self->eagle && !chunk.at("continues").get<bool>()) {
                fill_gap(self->eagle, sequence, position, self->known(tokens.front()));
            }
            for (const llama_token token : tokens) {
                batch.add(self->known(token), position++, sequence, /* output = */ false);
            }
        }
        if (!common_speculative_process(self->model.get(), batch)) {
            throw std::runtime_error("the draft context could not follow a batch");
        }
        return nullptr;
    });
}

EXPERTD_API void expertd_drafts_accept(drafter * self, int sequence, int n_accepted) {
    if (const sequence_state & state = self->sequences[sequence]; state.from_ngrams) {
        common_speculative_accept(state.ngrams.get(), sequence, n_accepted);
    }
    if (self->model) {
        common_speculative_accept(self->model.get(), sequence, n_accepted);
    }
}
