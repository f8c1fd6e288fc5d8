#include "workers.h"

#include "../context/clock.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace expertd {
namespace {

// A ticket is a task's number.
class threaded_workers final : public workers {
  public:
    explicit threaded_workers(size_t count) : running_(count) {
        for (size_t worker = 0; worker < count; ++worker) {
            threads_.emplace_back(&threaded_workers::serve, this, worker);
        }
    }

    ~threaded_workers() override {
        {
            std::unique_lock lock(mutex_);
            finished_.wait(lock, [this] { return queue_.empty(); });
            closing_ = true;
        }
        submitted_.notify_all();
        for (std::thread & thread : threads_) {
            thread.join();
        }
    }

    ticket submit(task work) override {
        const std::lock_guard lock(mutex_);
        queue_.push_back(std::move(work));
        submitted_.notify_one();
        return last_started_ + queue_.size();
    }

    void wait(ticket wanted) override {
        const auto       is_wanted = [wanted](ticket running) { return running > 0 && running <= wanted; };
        std::unique_lock lock(mutex_);
        finished_.wait(lock, [&] { return last_started_ >= wanted && std::none_of(running_.begin(), running_.end(), is_wanted); });
    }

    bool is_busy() override {
        const std::lock_guard lock(mutex_);
        return !queue_.empty() || !is_idle();
    }

    int64_t take_busy_ns() override {
        const std::lock_guard lock(mutex_);
        return std::exchange(busy_ns_, 0);
    }

  private:
    void serve(size_t worker) {
        std::unique_lock lock(mutex_);
        for (;;) {
            submitted_.wait(lock, [this] { return closing_ || !queue_.empty(); });
            if (closing_) {
                return;
            }
            const task work = std::move(queue_.front());
            queue_.pop_front();
            busy_since_      = is_idle() ? now_ns() : busy_since_;
            running_[worker] = ++last_started_;
            lock.unlock();
            work(worker);
            lock.lock();
            running_[worker] = 0;
            busy_ns_ += is_idle() ? now_ns() - busy_since_ : 0;
            finished_.notify_one();
        }
    }

    bool is_idle() const { return std::all_of(running_.begin(), running_.end(), std::logical_not{}); }

    std::mutex               mutex_;
    std::condition_variable  submitted_, finished_;
    std::deque<task>         queue_;
    std::vector<ticket>      running_; // by worker
    ticket                   last_started_ = 0;
    int64_t                  busy_since_ = 0, busy_ns_ = 0;
    bool                     closing_ = false;
    std::vector<std::thread> threads_;
};

// For the emulated GPU's timing mode, which has one thread. A ticket is the time at which its tasks have ended.
class simulated_workers final : public workers {
  public:
    explicit simulated_workers(size_t count) : free_at_(count) {}

    ticket submit(task work) override {
        const auto            first_free = std::min_element(free_at_.begin(), free_at_.end());
        const int64_t         start      = std::max(now_ns(), *first_free);
        std::function<void()> bound      = [&] { work(first_free - free_at_.begin()); };
        *first_free = ggml_emulator.run_beside(start, [](void * run) { (*static_cast<std::function<void()> *>(run))(); }, &bound);
        busy_ns_ += std::max<int64_t>(0, *first_free - std::max(start, last_end_));
        return last_end_ = std::max(last_end_, *first_free);
    }

    void    wait(ticket wanted) override { ggml_emulator.wait_until(wanted); }
    bool    is_busy() override { return last_end_ > now_ns(); }
    int64_t take_busy_ns() override { return std::exchange(busy_ns_, 0); }

  private:
    std::vector<int64_t> free_at_; // by worker
    int64_t              last_end_ = 0, busy_ns_ = 0;
};

} // namespace

std::unique_ptr<workers> workers::start(size_t count) {
    if (ggml_emulator.run_beside) {
        return std::make_unique<simulated_workers>(count);
    }
    return std::make_unique<threaded_workers>(count);
}

} // namespace expertd
