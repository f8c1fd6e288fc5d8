#include "host_time.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>
#include <random>
#include <utility>

#include "../card/settings.h"

namespace emulator {
namespace {

using namespace std::chrono_literals;
using Host = std::chrono::steady_clock;

// After a shorter gap between two readings, a thread has hardly been off its core.
constexpr auto LONG_GAP = 300us;

// How long this thread has had a core, in all.
Duration time_running() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// How long this thread has waited for a core, in all.
Duration time_in_run_queue() {
    int64_t running_ns = 0;
    int64_t waiting_ns = 0;
    std::ifstream("/proc/thread-self/schedstat") >> running_ns >> waiting_ns;
    return std::chrono::nanoseconds(waiting_ns);
}

// The best of many rounds, so that other programs do not count. New numbers each time, or a core learns them.
Duration sort_time() {
    constexpr int ROUNDS = 100;
    std::minstd_rand random;
    std::array<uint32_t, 4096> numbers;
    Duration best = Duration::max();
    for (int round = 0; round < ROUNDS; round++) {
        std::generate(numbers.begin(), numbers.end(), std::ref(random));
        const Time start = Host::now();
        std::sort(numbers.begin(), numbers.end());
        best = std::min(best, Host::now() - start);
    }
    return best;
}

}  // namespace

double host_slowdown() {
    const std::chrono::duration<double> theirs = settings().host_sort_time;
    static const double slowdown = theirs.count() > 0 ? theirs / sort_time() : 1;
    return slowdown;
}

Duration host_correction(Time host_now) {
    thread_local Time last_read = host_now;
    thread_local Duration ran_in_all = time_running();
    thread_local Duration queued_in_all = time_in_run_queue();
    const Duration gap = host_now - std::exchange(last_read, host_now);
    Duration ran = gap;
    Duration queued{};
    if (gap < LONG_GAP) {
        ran_in_all += gap;
    } else {
        const auto grown = [](Duration & total, Duration now, Duration most) {
            return std::clamp(now - std::exchange(total, now), Duration{}, most);
        };
        queued = grown(queued_in_all, time_in_run_queue(), gap);
        ran = grown(ran_in_all, time_running(), gap - queued);
    }
    return std::chrono::duration_cast<Duration>(ran * (host_slowdown() - 1)) - queued;
}

}  // namespace emulator

double expertd_host_sort_us() {
    return std::chrono::duration<double, std::micro>(emulator::sort_time()).count();
}
