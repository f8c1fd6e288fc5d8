#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

namespace expertd {

constexpr size_t CACHE_LINE = 64;

// As __builtin_prefetch numbers them.
enum cache_level { SECOND_CACHE = 2, FIRST_CACHE = 3 };

template <cache_level Into = SECOND_CACHE> void prefetch(const char * from, size_t bytes, size_t stride = CACHE_LINE) {
    for (size_t at = 0; at < bytes; at += stride) {
        __builtin_prefetch(from + at, 0, Into);
        asm volatile(""); // or GCC drops the loop, as it has no effect
    }
}

// Rows of weights that are cold in RAM, and are read in order.
struct cold_rows {
    static constexpr size_t LOOKAHEAD = 6 << 10; // about what one core reads in the RAM's latency

    const char * data;
    size_t       row_bytes;
    int64_t      count;

    const char * row(int64_t i) const { return data + i * row_bytes; }

    // A line of each page, to have all their addresses translated at once. It puts the processor's own prefetching off.
    void prefetch_pages() const { prefetch(data, count * row_bytes, 4096); }

    void prefetch_start() const { prefetch(data, std::min(LOOKAHEAD, count * row_bytes)); }

    // How far beyond what it reads of row `i` a loop should prefetch. The rows after these are another thread's.
    size_t lookahead(int64_t i) const { return std::min(LOOKAHEAD, (count - 1 - i) * row_bytes); }
};

// Scratch memory that starts on a cache line.
class aligned_bytes {
  public:
    // What it held is lost if it grows.
    void reserve(size_t size) {
        if (size > size_) {
            lines_.reset(new line[(size + CACHE_LINE - 1) / CACHE_LINE]);
            size_ = size;
        }
    }

    char * data() const { return reinterpret_cast<char *>(lines_.get()); }

  private:
    struct alignas(CACHE_LINE) line {
        char bytes[CACHE_LINE];
    };

    std::unique_ptr<line[]> lines_;
    size_t                  size_ = 0;
};

} // namespace expertd
