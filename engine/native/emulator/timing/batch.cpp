#include "batch.h"

#include "ledger.h"

namespace emulator {
namespace {

Batch current;

}  // namespace

const Batch & batch() {
    return current;
}

void begin_batch(const ggml_emulator_batch & shown) {
    const Pause pause;
    current.tokens.clear();
    current.outputs.clear();
    for (uint32_t i = 0; i < shown.n_tokens; i++) {
        current.tokens.push_back({shown.positions[i], shown.tokens != nullptr && shown.tokens[i] == WRONG_TOKEN});
        if (shown.outputs[i]) {
            current.outputs.push_back(current.tokens.back());
        }
    }
    current.depth = shown.is_head ? current.depth + !current.outputs.empty() : 0;
    current.n_steps += !shown.is_head;
    if (Ledger * book = ledger(); book != nullptr && (!shown.is_head || current.depth > 0)) {
        book->set_decoding(shown.is_head || current.outputs.size() == shown.n_tokens);
    }
}

}  // namespace emulator
