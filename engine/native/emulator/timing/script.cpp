#include "script.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "../card/settings.h"
#include "batch.h"

namespace emulator {
namespace {

constexpr float SURE = 50;  // over logits of 0

// From 0 to 1. The standard fixes what seed_seq gives.
double draw(int32_t position, int depth) {
    uint32_t bits;
    std::seed_seq{position, depth}.generate(&bits, &bits + 1);
    return bits / 0x1p32;
}

// Once the tokens before it are right. The last rate that is given holds for longer drafts too.
double chance_of_right(size_t depth) {
    const std::vector<double> & rates = settings().acceptance;
    const size_t last = std::min(depth, rates.size()) - 1;
    return last == 0 || rates[last] == 0 ? rates[last] : rates[last] / rates[last - 1];
}

int32_t next_token(const Batch::Token & after, int depth) {
    const int32_t position = after.position + 1;
    const bool errs = depth > 0 && (after.is_wrong || draw(position, depth) >= chance_of_right(depth));
    return errs ? WRONG_TOKEN : 'a' + static_cast<int32_t>(26 * draw(position, 0));
}

}  // namespace

void write_logits(ggml_tensor * logits) {
    std::memset(logits->data, 0, ggml_nbytes(logits));
    auto * row = static_cast<float *>(logits->data);
    for (const Batch::Token & token : batch().rows(logits->ne[1])) {
        row[next_token(token, batch().depth)] = SURE;
        row += logits->ne[0];
    }
}

}  // namespace emulator
