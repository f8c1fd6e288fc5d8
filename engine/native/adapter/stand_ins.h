#pragma once

#include "ggml-backend.h"

#include <map>

namespace expertd {

using stand_ins = std::map<ggml_backend_buffer_type_t, ggml_backend_buffer_type_t>; // to allocate from, in place of each key

inline ggml_backend_buffer_type_t stand_in_for(const stand_ins & types, ggml_backend_buffer_type_t own) {
    return types.count(own) ? types.at(own) : own;
}

} // namespace expertd
