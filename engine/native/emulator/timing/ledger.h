// The clock file, which the emulator shares with a benchmark: how far its clock is ahead, and what was busy.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <queue>
#include <string>
#include <tuple>

#include "../card/clock.h"

namespace emulator {

enum Resource { LINK, CPU, DEVICE, RESOURCES };

class Ledger {
public:
    // Throws std::invalid_argument.
    explicit Ledger(const std::string & path);

    // Moves the clock, and returns how far it is then ahead of the host's.
    Duration advance(Duration by) { return Duration(file_->ahead_ns += by.count()); }

    // A client that awaits a reply's first token has it pass in real time from the prompt's end. Otherwise
    // the clock would race on while that token is on its way, and the prompt would be blamed.
    bool skips() const { return !file_->awaits_token || !is_decoding_; }
    void set_decoding(bool is_decoding) { is_decoding_ = is_decoding; }

    void note_vram(int64_t bytes) { file_->most_vram_bytes = std::max<int64_t>(file_->most_vram_bytes, bytes); }

    void note(Resource resource, Time start, Time end);

    // Adds up what was noted before `until`. Resources that are busy at once share that time equally.
    void settle(Time until);

private:
    struct File {
        std::atomic<int64_t> ahead_ns;
        std::atomic<int64_t> busy_ns[RESOURCES];
        std::atomic<int64_t> most_vram_bytes;
        std::atomic<int64_t> awaits_token;  // the client's to write
    };
    using Edge = std::tuple<Time, Resource, int>;  // +1 where a booking starts, -1 where it ends

    File * file_;
    std::atomic<bool> is_decoding_ = false;

    std::mutex mutex_;  // guards the three below
    std::priority_queue<Edge, std::vector<Edge>, std::greater<>> edges_;
    std::array<int, RESOURCES> bookings_{};
    Time settled_;
};

// Null without a clock file.
Ledger * ledger();

}  // namespace emulator
