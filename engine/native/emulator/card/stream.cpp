#include "stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "settings.h"

namespace emulator {
namespace {

// All ones are NaN as a float and -1 as an index. A stripe of each page is enough, and takes little time.
void poison(void * target, size_t size) {
    constexpr size_t PAGE = 4096;
    constexpr size_t STRIPE = 256;
    for (size_t at = 0; at < size; at += PAGE) {
        std::memset(static_cast<char *>(target) + at, 0xff, std::min(STRIPE, size - at));
    }
}

}  // namespace

Time Stream::Mark::reach() const {
    return ticket ? stream->reach(*ticket) : Time{};
}

void Stream::submit(Step work) {
    push([this, work = std::move(work)](Time ready) {
        land(current_);
        return work(ready);
    });
}

void Stream::submit_upload(Copy copy, Step book) {
    push([=](Time ready) {
        begin_copy(copy, true);
        return book(ready);
    });
}

void Stream::submit_download(Copy copy, Step book) {
    push([=](Time ready) {
        begin_copy(copy, false);
        return book(ready);
    });
}

void Stream::submit_wait(Mark mark) {
    if (mark.stream.get() != this) {
        // The other stream may go on to change what this one has uploaded from, or downloaded.
        submit([mark](Time ready) { return std::max(ready, mark.reach()); });
    }
}

Stream::Mark Stream::mark() {
    const std::lock_guard lock(mutex_);
    return {shared_from_this(), last_};
}

void Stream::close() {
    synchronize();
    std::unique_lock lock(mutex_);
    closed_ = true;
    lock.unlock();
    work_ready_.notify_one();
    if (worker_.joinable()) {
        worker_.join();
    }
}

void Stream::push(Step step) {
    std::unique_lock lock(mutex_);
    last_ = std::make_shared<Ticket>(Ticket{last_ ? last_->number + 1 : 0, {}});
    queue_.push_back({std::move(step), now(), last_});
    if (settings().times_only()) {
        task_done_.wait(lock, [this] { return !running_; });
        while (!queue_.empty()) {
            run_next(lock);
        }
        return;
    }
    if (settings().has_upload_queue) {
        return;  // nothing runs until it is waited for, so an upload always comes too early if it can
    }
    if (!worker_.joinable()) {
        worker_ = std::thread(&Stream::serve, this);
    }
    lock.unlock();
    work_ready_.notify_one();
}

void Stream::begin_copy(const Copy & copy, bool is_upload) {
    // A copy in the other direction may still need what this one overwrites.
    if (std::exchange(uploading_, is_upload) != is_upload) {
        land(current_);
    }
    if (copy.size > 0) {
        const std::lock_guard lock(landing_mutex_);
        poison(copy.target, settings().times_only() ? 0 : copy.size);
        in_flight_.emplace_back(current_, copy);
    }
}

void Stream::land(uint64_t through) {
    const std::lock_guard lock(landing_mutex_);
    for (; !in_flight_.empty() && in_flight_.front().first <= through; in_flight_.pop_front()) {
        const Copy & copy = in_flight_.front().second;
        // The emulated host has no part in a copy. For a small one, stopping the clock would take longer.
        const auto pause = copy.size > (64 << 10) && settings().times_only() ? std::make_unique<Pause>() : nullptr;
        std::memcpy(copy.target, copy.source, copy.size);
    }
}

Time Stream::reach(const Ticket & ticket) {
    std::unique_lock lock(mutex_);
    while (!ticket.end) {
        if (running_) {
            task_done_.wait(lock);
        } else {
            run_next(lock);
        }
    }
    if (!queue_.empty()) {
        work_ready_.notify_one();  // the worker may have found this thread running and gone back to sleep
    }
    lock.unlock();
    land(ticket.number);
    return *ticket.end;
}

void Stream::run_next(std::unique_lock<std::mutex> & lock) {
    const Task task = std::move(queue_.front());
    queue_.pop_front();
    running_ = true;
    lock.unlock();

    current_ = task.ticket->number;
    busy_until_ = task.step(std::max(busy_until_, task.submitted));

    lock.lock();
    running_ = false;
    task.ticket->end = busy_until_;
    task_done_.notify_all();
}

void Stream::serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
        work_ready_.wait(lock, [this] { return closed_ || (!running_ && !queue_.empty()); });
        if (closed_) {
            return;
        }
        run_next(lock);
    }
}

}  // namespace emulator
