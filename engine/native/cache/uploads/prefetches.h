#pragma once

#include "copier.h"

#include <deque>
#include <map>

namespace expertd {

// Experts on their way into the cache, in the background. They go in the pauses between a layer's merge and the next
// lookup, when the device attends: then the RAM is idle, and no small copy queues behind them.
class prefetches {
  public:
    using mark = uint64_t; // bytes added so far; stands for a prefetch and all before it

    mark add(carrier &, const transfer &);

    // Starts as much as the link moves in this pause, going by the earlier ones of the same `kind`.
    void begin_pause(int32_t kind, double bytes_a_ns);
    void end_pause();

    mark begun() const { return reached_; }
    void wait(mark);
    void finish() { wait(added_); }

  private:
    struct waiting {
        carrier * by;
        transfer  rest;
    };
    struct started {
        carrier *       by;
        carrier::ticket ticket;
        mark            end;
    };

    void start_through(mark);

    std::deque<waiting> waiting_;
    std::deque<started> started_;
    mark                added_ = 0, reached_ = 0;

    std::map<int32_t, double> pause_ns_; // by kind
    double *                  pause_ = nullptr; // that is under way
    int64_t                   pause_began_ns_ = 0;
};

} // namespace expertd
