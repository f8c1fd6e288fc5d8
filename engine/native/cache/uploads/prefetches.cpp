#include "prefetches.h"

#include <algorithm>

namespace expertd {
namespace {

// An expert is needed again a token later at the soonest, which is more layers than this.
constexpr uint64_t layers_to_drain = 12;
constexpr uint64_t most_pieces     = 4; // of one tensor, since each has a fixed cost

} // namespace

prefetches::mark prefetches::add(copier & by, const transfer & wanted) {
    waiting_.push_back({ &by, wanted });
    least_part_ = GGML_PAD(wanted.size / most_pieces + 1, page);
    return added_ += wanted.size;
}

void prefetches::advance() {
    const uint64_t part = std::max<uint64_t>(GGML_PAD((added_ - reached_) / layers_to_drain, page), least_part_);
    start_through(std::min(added_, reached_ + part));
}

void prefetches::wait(mark wanted) {
    start_through(wanted);
    for (; !started_.empty() && started_.front().end <= wanted; started_.pop_front()) {
        started_.front().by->wait(started_.front().ticket);
    }
}

// No piece spans two prefetches, so each mark that `add` returned is the end of one.
void prefetches::start_through(mark wanted) {
    while (reached_ < wanted) {
        auto & [by, rest] = waiting_.front();
        transfer piece    = rest;
        piece.size        = std::min<uint64_t>(rest.size, wanted - reached_);
        started_.push_back({ by, by->trickle(piece), reached_ += piece.size });
        rest.target_offset += piece.size;
        rest.source_offset += piece.size;
        if ((rest.size -= piece.size) == 0) {
            waiting_.pop_front();
        }
    }
}

} // namespace expertd
