#pragma once

#include "copier.h"

#include <deque>

namespace expertd {

// Experts on their way into the cache, in the background. They go a little after each layer, since the RAM is idle only
// while the device attends: a whole expert would last into the CPU's next part, and slow it.
class prefetches {
  public:
    using mark = uint64_t; // bytes added so far; stands for a prefetch and all before it

    mark add(copier &, const transfer &);

    // Starts one layer's part of what waits.
    void advance();

    void wait(mark);
    void finish() { wait(added_); }

  private:
    struct waiting {
        copier * by;
        transfer rest;
    };
    struct started {
        copier *       by;
        copier::ticket ticket;
        mark           end;
    };

    void start_through(mark);

    std::deque<waiting> waiting_;
    std::deque<started> started_;
    mark                added_ = 0, reached_ = 0;
    uint64_t            least_part_ = 0; // bytes
};

} // namespace expertd
