#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace expertd {

// llama.cpp's own cache has the device read a slot of zeros for each expert that the CPU takes. It has one for each of
// a token's experts, and no token may read one twice, so in a batch they can run out: that miss is then uploaded.
// We keep no such slots. This is only their rule, for the policies that must decide as if we did.
class zero_slots {
  public:
    static int32_t count(int32_t n_used) { return std::min(n_used, 64); }

    explicit zero_slots(int32_t count) : readers_(count) {}

    void release_all() { std::fill(readers_.begin(), readers_.end(), 0); }

    // For an expert that these tokens chose, a bit for each. With no slots at all, the rule does not apply.
    bool take(uint32_t tokens) {
        const auto slot = std::find_if(readers_.begin(), readers_.end(), [&](uint32_t readers) { return !(readers & tokens); });
        if (slot != readers_.end()) {
            *slot |= tokens;
        }
        return slot != readers_.end() || readers_.empty();
    }

  private:
    std::vector<uint32_t> readers_;
};

} // namespace expertd
