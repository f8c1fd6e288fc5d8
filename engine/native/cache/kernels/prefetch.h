#pragma once

#include <cstddef>

namespace expertd {

constexpr size_t CACHE_LINE = 64;

} // namespace expertd
