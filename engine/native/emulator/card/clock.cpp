#include "clock.h"

#include <sys/prctl.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "../timing/host_time.h"
#include "../timing/ledger.h"

namespace emulator {
namespace {

using namespace std::chrono_literals;
using Host = std::chrono::steady_clock;

// Covers the time that an idle core takes to wake, on a virtual machine too.
constexpr auto FINAL_SPIN = 100us;

thread_local std::optional<Time> side_clock;

// Linux lets a timer fire 50 microseconds late by default: a tenth of one layer's uploads.
void sleep_without_slack(Duration duration) {
    const unsigned long slack_ns = prctl(PR_GET_TIMERSLACK);
    prctl(PR_SET_TIMERSLACK, 1UL);
    std::this_thread::sleep_for(duration);
    prctl(PR_SET_TIMERSLACK, slack_ns);
}

}  // namespace

Time now() {
    if (side_clock) {
        return *side_clock;
    }
    const Time host_now = Host::now();
    Ledger * book = ledger();
    return book == nullptr ? host_now : host_now + book->advance(host_correction(host_now));
}

void wait_until(Time deadline) {
    if (side_clock) {
        side_clock = std::max(*side_clock, deadline);
        return;
    }
    if (Ledger * book = ledger(); book != nullptr && book->skips()) {
        const Time start = now();
        book->advance(std::max(deadline, start) - start);
        book->settle(std::max(deadline, start));
        return;
    }
    if (const Duration left = deadline - now(); left > FINAL_SPIN) {
        sleep_without_slack(left - FINAL_SPIN);
    }
    while (now() < deadline) {
    }
}

Duration seconds(double count) {
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(count));
}

Duration transfer_time(double bytes, double gibs) {
    return gibs > 0 ? seconds(bytes / (gibs * (1 << 30))) : Duration{};
}

Pause::~Pause() {
    if (Ledger * book = ledger()) {
        book->advance(start_ - now());
    }
}

Time run_beside(Time not_before, const std::function<void()> & task) {
    const Pause pause;
    side_clock = std::max(now(), not_before);
    task();
    return *std::exchange(side_clock, std::nullopt);
}

bool is_beside() {
    return side_clock.has_value();
}

}  // namespace emulator
