#pragma once

#include "../cache/policy/layout.h"
#include "arena.h"
#include "ggml-cpp.h"

namespace expertd {

// The memory of one group's banks, a buffer for each. The ends of the buffers can be lent.
class group_memory {
  public:
    using sizes = std::vector<size_t>; // bytes, by bank; empty for none

    group_memory(ggml_backend_t backend, const group_layout & layout) : backend_(backend), slot_sizes_(layout.tensor_bytes) {}

    ggml_backend_t        backend() const { return backend_; }
    ggml_backend_buffer_t buffer(size_t bank) const { return buffers_[bank].get(); }

    // How banks of other sizes get their memory.
    struct plan {
        sizes  wanted;
        bool   renews; // the buffers
        bool   parks;  // see the source
        size_t n_common, most_kept; // slots
    };

    // New buffers are made beside all the old ones only where that leaves `margin` bytes free.
    plan make_plan(const sizes &, bool in_place, size_t margin) const;

    void copy_slot(int32_t from, int32_t to) const;

    // The first slots keep what they hold. The rest hold no NaN, since kernels read spare slots and a little past a slot.
    // Throws if the device refuses, and then there are no buffers.
    void fit(const plan &, size_t n_kept);

    void lend(arena &, double kept_part);

    bool is_lending() const;
    bool is_whole() const { return used_ == held(); }
    bool is_overwritten() const { return count_intact() < INT32_MAX; }

    // How many of the banks' last slots are lent, and how many of their first are as they were before that.
    int32_t count_lent() const;
    int32_t count_intact() const;

  private:
    sizes  held() const;
    size_t largest_bank() const;
    bool   fits_beside(const sizes &, size_t margin) const;
    size_t count_guests(size_t bank, size_t n_slots) const;
    void   copy(ggml_backend_buffer_t from, size_t offset, ggml_backend_buffer_t to, size_t to_offset, size_t slot_size, size_t n_slots) const;
    void   park(size_t n_kept, size_t n_common, bool back) const;
    void   renew(size_t bank, size_t size, size_t n_copied);
    void   renew(const plan &, size_t n_kept);

    ggml_backend_t                       backend_;
    std::vector<uint64_t>                slot_sizes_;
    std::vector<ggml_backend_buffer_ptr> buffers_;
    sizes                                used_;
    std::vector<arena::block *>          lent_; // by bank; empty before any lending
};

} // namespace expertd
