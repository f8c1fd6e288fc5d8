#pragma once

#include <algorithm>
#include <cstdint>

namespace expertd {

// What is known of a small batch's tokens, with a bit for each.
struct batch_rows {
    int32_t  n_tokens = 0;
    uint32_t drafted  = 0; // they may yet be rejected
    uint32_t unread   = 0; // nothing uses what the experts make of them: a draft's padding, and what a head only catches up on

    // They say nothing of a lookup that sees only a part of the batch.
    batch_rows of(int32_t n_looked_up) const { return n_looked_up == n_tokens ? *this : batch_rows{}; }

    // Gives each unread token the experts of the nearest earlier token that is read, or else of the first, so that it misses no others.
    void redirect(int32_t * ids, int32_t n_used) const {
        for (int32_t token = 0, read = unread ? __builtin_ctz(~unread) : 0; unread && token < n_tokens; ++token) {
            if (unread >> token & 1) {
                std::copy_n(ids + read * n_used, n_used, ids + token * n_used);
            } else {
                read = token;
            }
        }
    }
};

} // namespace expertd
