// The experts that the timing mode chooses, from a recorded trace.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ggml.h"

namespace emulator {

// The token at position p of any sequence is routed as the trace's token p, starting over at its end. So two
// servers see the same routing for the same conversation, however they batch it. A wrong draft is routed as
// the token half a trace away, or checking it would fetch just what the right one needs next.
class Routing {
public:
    // Reads an MCT1 file. Throws std::invalid_argument.
    explicit Routing(const std::string & path);

    // Writes the experts of each token of the batch to the front of its row of a router's ranking.
    void choose(ggml_tensor * ranking, int layer) const;

private:
    uint32_t n_expert_ = 0;
    uint32_t n_used_ = 0;
    std::vector<std::vector<int32_t>> layers_;  // of each traced layer, n_used_ ids for each token
};

Routing & routing();

}  // namespace emulator
