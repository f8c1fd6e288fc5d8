#pragma once

#include "../cpu/ffn.h"
#include "ggml-backend.h"
#include "residency.h"

#include <unordered_map>

struct llama_context;

namespace expertd {

class meter;

// Keeps some of the experts of a model that is larger than RAM, and reads the others whole, before they are needed.
// It only saves page faults: no result, and nothing that a device's cache holds, depends on it. Until `open`, every call
// returns at once.
class disk_tier {
  public:
    using compute_fn = std::function<ggml_status(ggml_cgraph *)>;

    explicit disk_tier(meter & counted_by);

    // Takes on the experts that lie in these mappings, whose files must stay open. Returns how many pieces have each size.
    std::map<size_t, size_t> open(const llama_context &, const std::vector<file_range> & mappings);
    bool                     is_on() const { return ctx_ != nullptr; }

    // From any thread.
    size_t held_bytes();
    void   set_room(size_t bytes);

    // A batch has chosen these experts of a layer. Returns once RAM has those that the card has not.
    void look_up(int32_t layer, const int32_t * ids, int64_t n_tokens, int64_t n_used);

    // The same for a large batch that will copy `weights`, with `host_ids` as the data of `ids`. It waits only for those.
    void copying(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids);

    // Returns once RAM has these bytes of `weights`, for one upload.
    void read(const ggml_tensor * weights, size_t offset, size_t size);

    // How many of the first experts can be timed with no page fault.
    int64_t read_sample(const expert_ffn &);

    // Computes a split of the CPU's, and stops wherever it has chosen experts, to read them.
    ggml_status compute(ggml_cgraph * split, const compute_fn &);

  private:
    struct layer {
        int32_t                         index;
        std::vector<std::vector<piece>> matrices; // [matrix][expert]
    };

    struct binding {
        size_t layer, matrix;
    };

    bool is_on_card(int32_t layer, int32_t expert) const;
    void mark(const ggml_tensor * weights, const void * ids, int64_t n_tokens, int64_t n_used, size_t stride);
    void enter(const binding &, bool has_card);
    void read_ahead(layer &, bool has_card);
    void acquire(piece &);
    void await_chosen(std::vector<piece> & matrix);
    void count_ram();
    void count_wait(int64_t since_ns);

    meter &               meter_;
    const llama_context * ctx_ = nullptr;

    std::vector<layer>                               layers_;
    std::unordered_map<const ggml_tensor *, binding> bindings_;

    // Of the batch and layer that are running.
    std::vector<bool> chosen_; // by expert
    bool              is_prompt_ = false;
    size_t            current_   = 0; // in `layers_`
    uint64_t          clock_     = 0; // lookups of replies

    std::mutex mutex_;
    residency  ram_; // last, so that its threads end before the pieces go
};

} // namespace expertd
