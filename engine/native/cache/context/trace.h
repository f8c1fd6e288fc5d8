#pragma once

#include "../policy/policy.h"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace expertd {

// Writes each lookup to the file that LLAMA_MOE_CACHE_TRACE names, if any, in llama.cpp's format MCT1.
class trace {
  public:
    // A cache that only measures a graph looks nothing up, and so leaves the file alone.
    explicit trace(const cache_layout & layout) : layout_(layout), path_(std::getenv("LLAMA_MOE_CACHE_TRACE")) {
        if (is_on() && !std::ofstream(path_, std::ios::app)) {
            throw std::runtime_error(std::string("LLAMA_MOE_CACHE_TRACE names ") + path_ + ", which cannot be written");
        }
    }

    void add(const lookup & asked) {
        if (is_on()) {
            if (!file_.is_open()) {
                start(layout_);
            }
            put(asked.layer, asked.n_used);
            put_list(asked.ids, asked.n_tokens * asked.n_used);
        }
    }

  private:
    bool is_on() const { return path_ && *path_; }

    void start(const cache_layout & layout) {
        file_.open(path_, std::ios::binary);
        file_ << "MCT1";
        put(layout.n_layer, layout.n_used, uint32_t(layout.groups.size()));
        for (const group_layout & group : layout.groups) {
            put(group.device, group.n_expert);
            put_list(group.layers.data(), group.layers.size());
            put(group.split, group.split_sum, group.host_bytes, group.device_host_bytes, group.alignment);
            put_list(group.tensor_bytes.data(), group.tensor_bytes.size());
        }
    }

    template <typename... Numbers> void put(Numbers... numbers) {
        (file_.write(reinterpret_cast<const char *>(&numbers), sizeof(numbers)), ...);
    }

    template <typename Number> void put_list(const Number * numbers, uint32_t count) {
        put(count);
        file_.write(reinterpret_cast<const char *>(numbers), count * sizeof(Number));
    }

    const cache_layout & layout_;
    const char *         path_;
    std::ofstream        file_;
};

} // namespace expertd
