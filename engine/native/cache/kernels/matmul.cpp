#include "matmul.h"

#include "general.h"

namespace expertd {

bool matmul::takes(ggml_type type) {
    return cpu_traits(type).vec_dot != nullptr;
}

std::unique_ptr<matmul> matmul::make(ggml_type type, int64_t width) {
    return std::make_unique<general_matmul>(type, width);
}

} // namespace expertd
