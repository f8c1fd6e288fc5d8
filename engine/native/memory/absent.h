#pragma once

#include "../cache/policy/policy.h"

#include <utility>

namespace expertd {

// The experts that have a slot since the last move of memory, and have yet to be uploaded. The policy counts them as
// cached, so its choices do not depend on this. Each is uploaded when a lookup first needs it.
class absent_experts {
  public:
    explicit absent_experts(const cache_policy & policy) : policy_(policy), is_absent_(policy.layout().n_layer) {
        for (size_t layer = 0; layer < is_absent_.size(); ++layer) {
            is_absent_[layer].resize(policy.slots(layer).size());
        }
    }

    void set(int32_t layer, int32_t expert, bool is_absent) { is_absent_[layer][expert] = is_absent; }

    // Whether the device really has it.
    bool is_cached(int32_t layer, int32_t expert) const { return policy_.holds(layer, expert) && !is_absent_[layer][expert]; }

    // Those among the ids, which the caller must now upload. Call it before the policy sees them.
    std::vector<placed> take(int32_t layer, const int32_t * ids, size_t n_ids) {
        std::vector<placed> fills;
        for (const int32_t * id = ids; id < ids + n_ids; ++id) {
            if (std::exchange(is_absent_[layer][*id], false) && policy_.holds(layer, *id)) {
                fills.push_back({ *id, policy_.slots(layer)[*id] });
            }
        }
        return fills;
    }

  private:
    const cache_policy &           policy_;
    std::vector<std::vector<char>> is_absent_; // [layer][expert]
};

} // namespace expertd
