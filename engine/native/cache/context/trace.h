#pragma once

#include "../policy/policy.h"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace expertd {

// Writes each lookup to the file that LLAMA_MOE_CACHE_TRACE names, if any, in llama.cpp's format MCT1.
class trace {
  public:
    explicit trace(const cache_layout & layout) {
        const char * path = std::getenv("LLAMA_MOE_CACHE_TRACE");
        if (!path || !*path) {
            return;
        }
        if (file_.open(path, std::ios::binary); !file_) {
            throw std::runtime_error(std::string("LLAMA_MOE_CACHE_TRACE names ") + path + ", which cannot be written");
        }
        file_ << "MCT1";
        put(layout.n_layer, layout.n_used, uint32_t(layout.groups.size()));
        for (const group_layout & group : layout.groups) {
            put(group.device, group.n_expert);
            put_list(group.layers.data(), group.layers.size());
            put(group.split, group.split_sum, group.host_bytes, group.device_host_bytes, group.alignment);
            put_list(group.tensor_bytes.data(), group.tensor_bytes.size());
        }
    }

    void add(const lookup & asked) {
        if (file_.is_open()) {
            put(asked.layer, asked.n_used);
            put_list(asked.ids, asked.n_tokens * asked.n_used);
        }
    }

  private:
    template <typename... Numbers> void put(Numbers... numbers) {
        (file_.write(reinterpret_cast<const char *>(&numbers), sizeof(numbers)), ...);
    }

    template <typename Number> void put_list(const Number * numbers, uint32_t count) {
        put(count);
        file_.write(reinterpret_cast<const char *>(numbers), count * sizeof(Number));
    }

    std::ofstream file_;
};

} // namespace expertd
