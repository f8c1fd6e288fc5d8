#pragma once

#include "ggml-impl.h"

namespace expertd {

// Some nodes of a split, as a graph that no backend takes for the whole.
inline ggml_cgraph part_of(const ggml_cgraph & split, ggml_tensor ** first, ggml_tensor ** last) {
    ggml_cgraph part = split;
    part.nodes       = first;
    part.n_nodes     = last - first;
    part.uid         = 0;
    return part;
}

} // namespace expertd
