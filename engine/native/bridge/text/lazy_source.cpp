// llama-common runs a draft context over every batch, rejected tokens too, and then once for each token of a draft.
// Here the accepted tokens wait, and go through it with the next draft's first token, or many at once.

#include "adapter/context.h"
#include "cache/context/runtime.h"
#include "draft_source.h"
#include "sampling.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace expertd {
namespace {

constexpr size_t most_waiting = max_cached_batch; // tokens, so a longer chunk is a prompt's
constexpr size_t most_merged  = 7;  // into a draft's first pass, since each size has a graph of its own

// The tokens of a sequence that the context has yet to read.
struct backlog {
    llama_pos          start = 0;
    llama_tokens       tokens;
    std::vector<float> states; // the model's hidden state before each token, and after the last
    bool               next_is_read = false; // by a draft's first pass, before the model itself

    llama_pos end() const { return start + tokens.size(); }
};

common_sampler * make_sampler(const llama_model * model) {
    common_params_sampling params;
    params.top_k    = 10; // a token's probability is among these, as in llama-common
    params.samplers = { COMMON_SAMPLER_TYPE_TOP_K };
    return common_sampler_init(model, params);
}

class lazy_source final : public draft_source {
  public:
    lazy_source(llama_context * target, llama_context * source, bool is_head) :
        target_(target),
        source_(source),
        width_(is_head ? llama_model_n_embd_out(llama_get_model(source)) : 0),
        is_recurrent_(!is_head && (llama_model_is_recurrent(llama_get_model(source)) || llama_model_is_hybrid(llama_get_model(source)))),
        sampler_(make_sampler(llama_get_model(source))),
        batch_(source),
        backlogs_(llama_n_seq_max(source), { 0, {}, std::vector<float>(width_) }) {
        if (is_head) {
            llama_set_embeddings_nextn(target, true, /* masked = */ false);
            llama_set_embeddings_nextn(source, true, /* masked = */ true);
            on_device_ = llama_set_embeddings_nextn_dev(target, true) && llama_set_ctx_state_src(source, target);
            llama_set_embeddings_nextn_dev(target, on_device_);
        }
    }

    void follow(const std::vector<followed_chunk> & chunks) override {
        int32_t row = 0;
        for (const followed_chunk & chunk : chunks) {
            backlog & waiting = backlogs_[chunk.sequence];
            if (!chunk.continues) {
                catch_up(chunk.sequence);
                waiting = { chunk.start, {}, std::vector<float>(width_) };
            }
            const size_t n_kept = chunk.tokens.size() - chunk.n_rejected;
            if (waiting.tokens.size() + n_kept > most_waiting) {
                catch_up(chunk.sequence);
            }
            append(waiting, chunk.tokens.data(), row, n_kept <= most_waiting ? n_kept : 1);
            if (n_kept > most_waiting) {
                catch_up(chunk.sequence);
                read_rest(chunk, row);
            }
            row += chunk.tokens.size();
        }
    }

    void draft(const draft_requests & requests) override {
        for (const auto & [sequence, wanted] : requests) {
            const size_t n_rows = backlogs_[sequence].tokens.size() + 1;
            if (n_rows > most_merged + 1 || n_rows * requests.size() > llama_n_ubatch(source_)) {
                catch_up(sequence);
            }
        }
        batch_.clear();
        std::vector<stream> streams;
        for (const auto & [sequence, wanted] : requests) {
            backlog & waiting = backlogs_[sequence];
            add_backlog(sequence);
            streams.push_back({ sequence, wanted, add(wanted->id_last, wanted->pos0, sequence, waiting.states.data() + waiting.tokens.size() * width_, true) });
        }
        run_first_pass(streams);
        std::vector<std::vector<uint8_t>> saved;
        for (const auto & [sequence, wanted] : requests) {
            mark_read(backlogs_[sequence], backlogs_[sequence].tokens.size());
            backlogs_[sequence].next_is_read = true;
            saved.push_back(is_recurrent_ ? save(sequence) : std::vector<uint8_t>{});
        }
        while (extend(streams)) {
            run();
        }
        for (size_t i = 0; i < requests.size(); ++i) {
            take_back(requests[i].first, requests[i].second->pos0 + 1, saved[i]);
        }
    }

    // It may be asked for while the compute buffers are refused. A source that then loses its text only guesses worse.
    void catch_up(llama_seq_id sequence) override {
        backlog & waiting = backlogs_[sequence];
        if (waiting.tokens.empty()) {
            return;
        }
        batch_.clear();
        add_backlog(sequence);
        try {
            run();
            llama_synchronize(source_);
        } catch (const std::exception &) {
            llama_memory_seq_rm(llama_get_memory(source_), sequence, -1, -1);
        }
        mark_read(waiting, waiting.tokens.size());
    }

    void forget(llama_seq_id sequence, llama_pos from) override {
        backlog & waiting = backlogs_[sequence];
        if (from < waiting.end()) {
            waiting.tokens.resize(std::max(0, from - waiting.start));
            waiting.states.resize((waiting.tokens.size() + 1) * width_);
        }
    }

  private:
    struct stream {
        llama_seq_id                      sequence;
        common_speculative_draft_params * wanted;
        int32_t                           row; // of the batch, which gives its next token
    };

    int32_t add(llama_token token, llama_pos position, llama_seq_id sequence, const float * state, bool output) {
        const int32_t row = batch_.add(token, position, sequence, output);
        if (state) {
            batch_.set_embd_state(row, { state, 1, width_ });
        }
        return row;
    }

    void add_backlog(llama_seq_id sequence) {
        const backlog & waiting = backlogs_[sequence];
        for (size_t i = 0; i < waiting.tokens.size(); ++i) {
            add(waiting.tokens[i], waiting.start + i, sequence, waiting.states.data() + i * width_, false);
        }
    }

    // The model's states after these tokens are those of its batch from `row` on.
    void append(backlog & waiting, const llama_token * tokens, int32_t row, size_t count) const {
        waiting.tokens.insert(waiting.tokens.end(), tokens, tokens + count);
        waiting.states.resize((waiting.tokens.size() + 1) * width_);
        fetch(row, count, waiting.states.data() + waiting.states.size() - count * width_);
        if (std::exchange(waiting.next_is_read, false)) {
            mark_read(waiting, 1);
        }
    }

    void fetch(int32_t row, size_t count, float * states) const {
        if (on_device_) {
            llama_get_embeddings_nextn_rows(target_, row, count, states);
        } else if (width_) {
            std::copy_n(llama_get_embeddings_nextn_ith(target_, row), count * width_, states);
        }
    }

    // A prompt's chunk after its first token, with the states from where the model left them.
    void read_rest(const followed_chunk & chunk, int32_t row) {
        const float * states = width_ && !on_device_ ? llama_get_embeddings_nextn_ith(target_, row) : nullptr;
        batch_.clear();
        for (size_t i = 0; i + 1 < chunk.tokens.size(); ++i) {
            add(chunk.tokens[i + 1], chunk.start + i + 1, chunk.sequence, states ? states + i * width_ : nullptr, false);
            if (on_device_) {
                batch_.set_embd_state_row(i, row + i);
            }
        }
        run();
        backlogs_[chunk.sequence].start = chunk.start + chunk.tokens.size();
        fetch(row + chunk.tokens.size() - 1, 1, backlogs_[chunk.sequence].states.data());
    }

    void mark_read(backlog & waiting, size_t count) const {
        waiting.start += count;
        waiting.tokens.erase(waiting.tokens.begin(), waiting.tokens.begin() + count);
        waiting.states.erase(waiting.states.begin(), waiting.states.begin() + count * width_);
    }

    void run() {
        const int32_t most = llama_n_batch(source_);
        for (int32_t first = 0; first < batch_.size(); first += most) {
            if (llama_process(source_, LLAMA_PROCESS_TYPE_DECODE, batch_.get_sub_batch(first, std::min(most, batch_.size() - first))) != 0) {
                throw std::runtime_error("the draft context could not run a batch");
            }
        }
    }

    // A head has one layer, so its experts count only for the tokens that give logits. It runs them as its model's.
    void run_first_pass(const std::vector<stream> & streams) {
        batch_rows & rows = runtime_of(*target_).rows;
        if (width_ && batch_.size() < max_cached_batch) {
            rows = { batch_.size(), 0, (1u << batch_.size()) - 1 };
            for (const stream & each : streams) {
                rows.unread &= ~(1u << each.row);
            }
        }
        run();
        rows = {};
    }

    // Gives each draft the token of the pass that has run, and batches those that go on. False if none does.
    bool extend(std::vector<stream> & streams) {
        batch_.clear();
        for (const stream & each : std::exchange(streams, {})) {
            common_sampler_sample(sampler_.get(), source_, each.row);
            const llama_token_data best  = common_sampler_get_candidates(sampler_.get(), true)->data[0];
            llama_tokens &         draft = *each.wanted->result;
            if (each.wanted->keeps(best.p)) {
                draft.push_back(best.id);
            }
            if (int32_t(draft.size()) < each.wanted->n_max) {
                const float * state = width_ ? llama_get_embeddings_nextn_ith(source_, each.row) : nullptr;
                streams.push_back({ each.sequence, each.wanted, add(best.id, each.wanted->pos0 + draft.size(), each.sequence, state, true) });
            }
        }
        return !streams.empty();
    }

    std::vector<uint8_t> save(llama_seq_id sequence) const {
        std::vector<uint8_t> state(llama_state_seq_get_size_ext(source_, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
        llama_state_seq_get_data_ext(source_, state.data(), state.size(), sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        return state;
    }

    void take_back(llama_seq_id sequence, llama_pos from, const std::vector<uint8_t> & saved) const {
        const bool restored = saved.empty() || llama_state_seq_set_data_ext(source_, saved.data(), saved.size(), sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        if (!restored || !llama_memory_seq_rm(llama_get_memory(source_), sequence, from, -1)) {
            throw std::runtime_error("the draft context could not take back a draft");
        }
    }

    llama_context * const target_, * const source_;
    const size_t          width_; // of a hidden state; 0 for a draft model, which reads none
    const bool            is_recurrent_;
    bool                  on_device_ = false; // the states of the model's last batch
    common_sampler_ptr    sampler_;
    common_batch          batch_;
    std::vector<backlog>  backlogs_; // by sequence
};

} // namespace

std::unique_ptr<draft_source> make_lazy_source(llama_context * target, llama_context * source, bool is_head) {
    return std::make_unique<lazy_source>(target, source, is_head);
}

} // namespace expertd
