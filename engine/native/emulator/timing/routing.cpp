#include "routing.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "../card/settings.h"
#include "batch.h"

namespace emulator {
namespace {

constexpr uint32_t MAGIC = 'M' | 'C' << 8 | 'T' << 16 | '1' << 24;

}  // namespace

// docs/dev/formats.md has the format.
Routing::Routing(const std::string & path) {
    std::ifstream file(path, std::ios::binary);
    const auto word = [&file] {
        uint32_t value = 0;
        return file.read(reinterpret_cast<char *>(&value), sizeof(value)) ? value : 0;
    };
    const auto require = [&path](bool holds) {
        if (!holds) {
            throw std::invalid_argument("EXPERTD_EMULATED_ROUTING is " + path +
                                        ", which is no MCT1 trace with tokens in it: `expertd convert-trace` writes one");
        }
    };
    require(word() == MAGIC);
    word();  // layers
    n_used_ = word();
    for (uint32_t n_groups = word(); n_groups > 0 && file; n_groups--) {
        word();  // device
        n_expert_ = word();
        file.ignore(sizeof(uint32_t) * word() + 2 * sizeof(double) + 3 * sizeof(uint64_t));
        file.ignore(sizeof(uint64_t) * word());
    }
    std::map<uint32_t, std::vector<int32_t>> by_layer;
    for (uint32_t layer = word(); file; layer = word()) {
        word();  // experts for each token
        for (uint32_t n_ids = word(); n_ids > 0; n_ids--) {
            const uint32_t id = word();
            if (!file) {
                break;
            }
            require(id < n_expert_);
            by_layer[layer].push_back(id);
        }
    }
    require(!by_layer.empty() && 0 < n_used_ && n_used_ <= n_expert_);
    for (auto & [layer, ids] : by_layer) {
        require(ids.size() >= n_used_);
        layers_.push_back(std::move(ids));
    }
}

void Routing::choose(ggml_tensor * ranking, int layer) const {
    if (ranking->ne[0] != n_expert_) {
        GGML_ABORT("emulated GPU: the model has %d experts and the trace %u: set EXPERTD_EMULATED_ROUTING to a trace of such a model",
                   static_cast<int>(ranking->ne[0]), n_expert_);
    }
    const std::vector<int32_t> & ids = layers_[layer % layers_.size()];
    const std::vector<Batch::Token> & rows = batch().rows(ranking->ne[1]);
    const size_t length = ids.size() / n_used_;
    for (size_t row = 0; row < rows.size(); row++) {
        const size_t token = (rows[row].position + rows[row].is_wrong * length / 2) % length;
        auto * ranks = reinterpret_cast<int32_t *>(static_cast<char *>(ranking->data) + row * ranking->nb[1]);
        // The rest of the row counts on, for a model that uses more experts than the trace's.
        std::iota(ranks, ranks + n_expert_, 0);
        for (size_t rank = 0; rank < n_used_; rank++) {
            std::swap(ranks[rank], *std::find(ranks, ranks + n_expert_, ids[token * n_used_ + rank]));
        }
    }
}

Routing & routing() {
    static Routing instance(settings().routing_file);
    return instance;
}

}  // namespace emulator
