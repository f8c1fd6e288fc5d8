#include "group_memory.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

// A new buffer can be filled from the old one only while both exist, and a full card has no room for that. So the largest
// bank goes first and comes back last. Meanwhile its first slots are parked in the other banks, behind as many of theirs.
namespace expertd {
namespace {

size_t sum(const group_memory::sizes & sizes) { return std::accumulate(sizes.begin(), sizes.end(), size_t{ 0 }); }

} // namespace

group_memory::sizes group_memory::held() const {
    sizes result;
    for (const auto & buffer : buffers_) {
        result.push_back(ggml_backend_buffer_get_size(buffer.get()));
    }
    return result;
}

size_t group_memory::largest_bank() const { return std::max_element(slot_sizes_.begin(), slot_sizes_.end()) - slot_sizes_.begin(); }

bool group_memory::fits_beside(const sizes & wanted, size_t margin) const {
    size_t free, total;
    ggml_backend_dev_memory(ggml_backend_get_device(backend_), &free, &total);
    return wanted[largest_bank()] + std::max(sum(wanted), sum(held())) - sum(held()) + margin <= free;
}

// The largest bank's slots that so many of this one's can park.
size_t group_memory::count_guests(size_t bank, size_t n_slots) const {
    return bank == largest_bank() ? 0 : n_slots * slot_sizes_[bank] / slot_sizes_[largest_bank()];
}

group_memory::plan group_memory::make_plan(const sizes & wanted, bool in_place, size_t margin) const {
    plan made{ wanted, !in_place && wanted != held(), false, 0, 0 };
    if (buffers_.empty() || wanted.empty()) {
        return made;
    }
    const size_t largest = largest_bank();
    made.n_common = made.most_kept = std::min(held()[largest], wanted[largest]) / slot_sizes_[largest];
    made.parks                     = made.renews && !fits_beside(wanted, margin);
    const auto can_park            = [&](size_t n_kept) {
        size_t n_parked = 0;
        for (size_t bank = 0; bank < buffers_.size(); ++bank) {
            n_parked += count_guests(bank, made.n_common - n_kept);
        }
        return n_parked >= n_kept;
    };
    while (made.parks && !can_park(made.most_kept)) {
        --made.most_kept;
    }
    return made;
}

void group_memory::copy(ggml_backend_buffer_t from, size_t offset, ggml_backend_buffer_t to, size_t to_offset, size_t slot_size,
                        size_t n_slots) const {
    if (n_slots > 0) {
        ggml_tensor source = bytes_of(from, offset, slot_size, n_slots), target = bytes_of(to, to_offset, slot_size, n_slots);
        ggml_backend_tensor_copy_async(backend_, backend_, &source, &target);
    }
}

void group_memory::copy_slot(int32_t from, int32_t to) const {
    for (size_t bank = 0; bank < buffers_.size(); ++bank) {
        copy(buffer(bank), from * slot_sizes_[bank], buffer(bank), to * slot_sizes_[bank], slot_sizes_[bank], 1);
    }
}

void group_memory::park(size_t n_kept, size_t n_common, bool back) const {
    ggml_backend_buffer_t home = buffer(largest_bank());
    const size_t          size = slot_sizes_[largest_bank()];
    for (size_t bank = 0, first = 0; bank < buffers_.size(); ++bank) {
        const size_t count = std::min(n_kept - first, count_guests(bank, n_common - n_kept)), behind = n_kept * slot_sizes_[bank];
        back ? copy(buffer(bank), behind, home, first * size, size, count) : copy(home, first * size, buffer(bank), behind, size, count);
        first += count;
    }
    ggml_backend_synchronize(backend_);
}

void group_memory::renew(size_t bank, size_t size, size_t n_copied) {
    ggml_backend_buffer_ptr made(ggml_backend_alloc_buffer(backend_, size));
    if (!made) {
        buffers_.clear();
        used_.clear();
        throw std::runtime_error("failed to allocate buffer for MoE cache");
    }
    ggml_backend_buffer_set_usage(made.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    copy(buffer(bank), 0, made.get(), 0, slot_sizes_[bank], n_copied);
    ggml_backend_synchronize(backend_);
    buffers_[bank] = std::move(made);
}

void group_memory::renew(const plan & plan, size_t n_kept) {
    const size_t largest = largest_bank();
    const bool   parks   = plan.parks && n_kept > 0;
    lent_.clear();
    if (n_kept == 0) {
        buffers_.clear();
    } else if (parks) {
        park(n_kept, plan.n_common, false);
        buffers_[largest].reset();
    }
    buffers_.resize(plan.wanted.size());
    for (size_t bank = 0; bank < buffers_.size(); ++bank) {
        if (!parks || bank != largest) {
            renew(bank, plan.wanted[bank], parks ? plan.n_common : n_kept);
        }
    }
    if (parks) {
        renew(largest, plan.wanted[largest], 0);
        park(n_kept, plan.n_common, true);
    }
}

void group_memory::fit(const plan & plan, size_t n_kept) {
    const sizes & wanted = plan.wanted;
    ggml_backend_synchronize(backend_);
    // Slots that have only been the cache's hold numbers, if not the right ones.
    const size_t n_sound = plan.renews || used_.empty() ? 0 : std::min<size_t>(used_[0] / slot_sizes_[0], count_intact());
    if (plan.renews) {
        renew(plan, n_kept);
    }
    used_ = wanted;
    for (size_t bank = 0; bank < wanted.size(); ++bank) {
        const size_t size = slot_sizes_[bank], first = std::max(n_kept, n_sound) * size;
        if (first < wanted[bank]) {
            ggml_tensor rest = bytes_of(buffer(bank), first, size, (wanted[bank] - first) / size);
            ggml_backend_tensor_memset(&rest, 0, 0, ggml_nbytes(&rest));
        }
    }
    for (size_t bank = 0; bank < lent_.size(); ++bank) {
        lent_[bank]->floor        = wanted.empty() ? 0 : wanted[bank];
        lent_[bank]->cleared_from = SIZE_MAX;
        GGML_ASSERT(lent_[bank]->floor <= lent_[bank]->lent_from());
    }
}

void group_memory::lend(arena & lender, double kept_part) {
    lent_.clear();
    for (size_t bank = 0; bank < buffers_.size(); ++bank) {
        lent_.push_back(&lender.add(buffer(bank), kept_part * used_[bank]));
    }
}

bool group_memory::is_lending() const {
    return std::any_of(lent_.begin(), lent_.end(), [](const arena::block * block) { return !block->cuts.empty(); });
}

int32_t group_memory::count_lent() const {
    size_t count = 0;
    for (size_t bank = 0; bank < lent_.size(); ++bank) {
        count = std::max(count, (used_[bank] - std::min(used_[bank], lent_[bank]->lent_from()) + slot_sizes_[bank] - 1) / slot_sizes_[bank]);
    }
    return count;
}

int32_t group_memory::count_intact() const {
    size_t count = INT32_MAX;
    for (size_t bank = 0; bank < lent_.size(); ++bank) {
        count = std::min(count, lent_[bank]->cleared_from / slot_sizes_[bank]);
    }
    return count;
}

} // namespace expertd
