// The time of the server's own code, which really runs. This turns it into the emulated machine's.
#pragma once

#include "../card/clock.h"

namespace emulator {

// How many times as long as this host the emulated machine takes for the same code.
double host_slowdown();

// What to add to the host's time since this thread last asked. The emulated machine has cores of another speed,
// and no other programs to take them away.
Duration host_correction(Time host_now);

}  // namespace emulator

// The yardstick of a core's speed: the microseconds that this host takes to sort a few thousand numbers.
extern "C" __attribute__((visibility("default"))) double expertd_host_sort_us();
