// The batch that llama.cpp is running, as its hook tells the timing mode.
#pragma once

#include <cstdint>
#include <vector>

#include "../hooks.h"

namespace emulator {

// What a head drafts where it is wrong. No text holds this byte.
constexpr int32_t WRONG_TOKEN = 0x7f;

struct Batch {
    struct Token {
        int32_t position;
        bool is_wrong;
    };
    std::vector<Token> tokens;
    std::vector<Token> outputs;  // those of them that give logits
    int depth = 0;               // of a head's batch: which token of a draft its outputs are, from 1
    uint64_t n_steps = 0;        // how many batches the model itself has begun

    // Past some point, a graph goes on with its outputs alone.
    const std::vector<Token> & rows(size_t n_rows) const { return n_rows == tokens.size() ? tokens : outputs; }
};

const Batch & batch();

void begin_batch(const ggml_emulator_batch & shown);

}  // namespace emulator
