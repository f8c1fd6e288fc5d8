#pragma once

#include "policy.h"

namespace expertd {

// The distinct experts of one lookup, and which of its tokens chose each.
class selection {
  public:
    explicit selection(int32_t n_expert) : tokens_of_(n_expert) {}

    void read(const lookup & asked) {
        for (const int32_t expert : experts_) {
            tokens_of_[expert] = 0;
        }
        experts_.clear();
        for (int32_t i = 0; i < asked.n_tokens * asked.n_used; ++i) {
            if (!tokens_of_[asked.ids[i]]) {
                experts_.push_back(asked.ids[i]);
            }
            tokens_of_[asked.ids[i]] |= 1u << (i / asked.n_used);
        }
    }

    const std::vector<int32_t> & experts() const { return experts_; } // in the order of their first use
    uint32_t                     tokens_of(int32_t expert) const { return tokens_of_[expert]; } // a bit for each

  private:
    std::vector<int32_t>  experts_;
    std::vector<uint32_t> tokens_of_;
};

} // namespace expertd
