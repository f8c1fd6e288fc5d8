#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace expertd {

// Threads that start tasks in the order given. One thread submits and waits.
class workers {
  public:
    using task   = std::function<void(size_t worker)>;
    using ticket = int64_t; // stands for a task and all before it; 0 for none

    static std::unique_ptr<workers> start(size_t count);

    virtual ~workers() = default; // finishes every task first

    virtual ticket submit(task) = 0;
    virtual void   wait(ticket) = 0;

    // For timers alone: no decision may depend on it.
    virtual bool is_busy() = 0;

    // For how long at least one task was running, since the last call. Ask when none is.
    virtual int64_t take_busy_ns() = 0;
};

} // namespace expertd
