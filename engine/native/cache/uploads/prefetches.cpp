#include "prefetches.h"

#include "../context/clock.h"

#include <algorithm>
#include <utility>

namespace expertd {
namespace {

constexpr double filled = 0.9;  // of a pause
constexpr double growth = 1.05; // of its estimate, which follows the shortest of late
constexpr double longest_first_ns = 1e6; // a step's last pause may have lasted until the next request

} // namespace

prefetches::mark prefetches::add(carrier & by, const transfer & wanted) {
    waiting_.push_back({ &by, wanted });
    return added_ += wanted.size;
}

void prefetches::begin_pause(int32_t kind, double bytes_a_ns) {
    pause_          = &pause_ns_[kind];
    pause_began_ns_ = now_ns();
    start_through(std::min(added_, reached_ + GGML_PAD(uint64_t(filled * *pause_ * bytes_a_ns), page)));
}

void prefetches::end_pause() {
    if (double * estimate = std::exchange(pause_, nullptr)) {
        const double took = now_ns() - pause_began_ns_;
        *estimate         = std::min(took, *estimate > 0 ? *estimate * growth : longest_first_ns);
    }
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
