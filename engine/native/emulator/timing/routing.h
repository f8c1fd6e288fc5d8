// The experts that the timing mode chooses, from a recorded trace.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ggml.h"

namespace emulator {

// The token at position p of any sequence is routed as the trace's token p, starting over at its end. So two
// servers see the same routing for the same conversation, however they batch it.
class Routing {
public:
    // Reads an MCT1 file. Throws std::invalid_argument.
    explicit Routing(const std::string & path);

    // The graph has just shown its tokens' positions.
    void see_positions(const ggml_tensor * positions, int64_t n_tokens);

    // Writes each token's experts to the front of its row of a router's ranking.
    void choose(ggml_tensor * ranking, int layer);

    // How many batches have begun.
    uint64_t n_batches() const { return n_batches_; }

private:
    uint32_t n_expert_ = 0;
    uint32_t n_used_ = 0;
    std::vector<std::vector<int32_t>> layers_;  // of each traced layer, n_used_ ids for each token

    std::vector<int32_t> positions_;
    bool has_fresh_positions_ = false;
    int last_layer_ = 0;
    uint64_t n_batches_ = 0;
};

Routing & routing();

}  // namespace emulator
