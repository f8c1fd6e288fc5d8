#pragma once

#include "../../emulator/hooks.h"

#include <chrono>

namespace expertd {

inline int64_t real_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// The steady clock, or the emulated machine's.
inline int64_t now_ns() { return ggml_emulator.now_ns ? ggml_emulator.now_ns() : real_ns(); }

} // namespace expertd
