#include "draft_source.h"
#include "llama-model.h"

#include <stdexcept>

namespace expertd {
namespace {

class eager_source final : public draft_source {
  public:
    explicit eager_source(common_params_speculative & params) :
        source_(params.draft.ctx_dft),
        drafter_(common_speculative_init(params, llama_n_seq_max(source_))) {}

    void follow(const std::vector<followed_chunk> & chunks) override {
        common_batch batch;
        for (const followed_chunk & chunk : chunks) {
            if (!chunk.continues && llama_get_model(source_)->arch == LLM_ARCH_EAGLE3) {
                fill_gap(chunk);
            }
            for (size_t i = 0; i < chunk.tokens.size(); ++i) {
                batch.add(chunk.tokens[i], chunk.start + i, chunk.sequence, i + chunk.n_outputs >= chunk.tokens.size());
            }
        }
        if (!common_speculative_process(drafter_.get(), batch)) {
            throw std::runtime_error("the draft context could not follow a batch");
        }
        for (const followed_chunk & chunk : chunks) {
            if (chunk.n_drafted > 0) {
                common_speculative_accept(drafter_.get(), chunk.sequence, chunk.n_drafted - chunk.n_rejected);
            }
        }
    }

    void draft(const draft_requests & requests) override {
        for (const auto & [sequence, wanted] : requests) {
            auto & its   = common_speculative_get_draft_params(drafter_.get(), sequence) = *wanted;
            its.drafting = true;
            its.keeps    = [&its, wanted = wanted](float probability) {
                const bool keeps = wanted->keeps(probability);
                its.n_max        = wanted->n_max;
                return keeps;
            };
        }
        common_speculative_draft(drafter_.get());
        for (const auto & [sequence, wanted] : requests) {
            if (!llama_memory_seq_rm(llama_get_memory(source_), sequence, wanted->pos0, -1)) {
                throw std::runtime_error("the draft context could not take back a draft");
            }
        }
    }

  private:
    // EAGLE3 writes a position only once it sees the next token, so a text that comes back may lack its last
    // one. llama.cpp allows no gap, and one position of zeros costs a draft little.
    void fill_gap(const followed_chunk & chunk) {
        if (llama_memory_seq_pos_max(llama_get_memory(source_), chunk.sequence) == chunk.start - 2) {
            const std::vector<float> zeros(llama_model_n_embd(llama_get_model(source_)));
            common_batch             batch(source_);
            batch.set_embd(batch.add(chunk.tokens.front(), chunk.start - 1, chunk.sequence, /* output = */ false), { zeros.data(), 1, zeros.size() });
            if (llama_process(source_, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
                throw std::runtime_error("the draft context could not resume a text");
            }
        }
    }

    llama_context * const  source_;
    common_speculative_ptr drafter_;
};

} // namespace

std::unique_ptr<draft_source> make_eager_source(common_params_speculative params) { return std::make_unique<eager_source>(params); }

} // namespace expertd
