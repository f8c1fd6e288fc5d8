#include "residency.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace expertd {
namespace {

// Most experts that come to the card soon leave it again. In replays of real routing, dropping them from RAM at once
// tripled the reads from disk, and after two to four hits made the fewest.
constexpr int32_t hits_to_settle = 3;

} // namespace

void residency::set_room(size_t bytes) {
    room_ = bytes;
    for (piece * victim; held_ > room_ && (victim = next_to_leave(0));) {
        disk_reader::free_frame(evict(*victim), victim->bytes);
    }
}

size_t residency::acquire(piece & wanted) {
    const size_t size = wanted.bytes.size;
    if (wanted.state == piece::in_use || (wanted.state == piece::absent && in_use_bytes_ + size > room_)) {
        return 0;
    }
    in_use_.push_back(&wanted);
    in_use_bytes_ += size;
    if (std::exchange(wanted.state, piece::in_use) == piece::idle) {
        unlist(wanted);
        return 0;
    }
    void * frame = nullptr;
    while (held_ + size > room_) {
        piece & victim = *next_to_leave(size);
        if (std::get<piece::kind>(victim.place) == piece::on_card && !is_on_card_(victim)) {
            victim.card_hits = 0;
            rank_again(victim);
        } else if (victim.bytes.size == size && !frame) {
            frame = evict(victim);
        } else {
            disk_reader::free_frame(evict(victim), victim.bytes);
        }
    }
    held_ += size;
    reader_.start(wanted, frame);
    return size;
}

void residency::release_all_but(int32_t layer) {
    const auto kept = std::stable_partition(in_use_.begin(), in_use_.end(), [&](const piece * each) { return each->layer != layer; });
    size_t     bytes = 0;
    std::for_each(kept, in_use_.end(), [&](const piece * each) { bytes += each->bytes.size; });
    release_down_to(bytes);
}

void residency::release_down_to(size_t bytes) {
    for (; in_use_bytes_ > bytes; in_use_.pop_front()) {
        in_use_bytes_ -= in_use_.front()->bytes.size;
        make_idle(*in_use_.front());
    }
}

void residency::rank_again(piece & changed) {
    if (changed.state == piece::idle) {
        unlist(changed);
        make_idle(changed);
    }
}

// Of those on the card, the last used is the likeliest to stay there.
void residency::make_idle(piece & released) {
    const int64_t used = released.last_use;
    released.state     = piece::idle;
    released.place     = released.card_hits >= hits_to_settle ? piece::rank{ piece::on_card, -used, &released }
                         : used == 0                          ? piece::rank{ piece::of_prompts, -++n_released_, &released }
                                                              : piece::rank{ piece::of_replies, used, &released };
    idle_[released.bytes.size].insert(released.place);
}

// Within a kind, one of the preferred size goes first, since its frame can be used again.
piece * residency::next_to_leave(size_t preferred_size) {
    const auto order = [&](const piece * each) { return std::tuple(std::get<piece::kind>(each->place), each->bytes.size != preferred_size, each->place); };
    piece *    first = nullptr;
    for (const auto & [size, ranks] : idle_) {
        if (piece * head = ranks.empty() ? nullptr : std::get<piece *>(*ranks.begin()); head && (!first || order(head) < order(first))) {
            first = head;
        }
    }
    return first;
}

void * residency::evict(piece & victim) {
    unlist(victim);
    victim.state = piece::absent;
    held_ -= victim.bytes.size;
    return reader_.take_frame(victim);
}

} // namespace expertd
