// What the model and its MTP head say in the timing mode.
#pragma once

#include "ggml.h"

namespace emulator {

// The model's token at a position is a letter that depends on nothing else, so two servers write the same text.
// A head is as sure of each guess, and is right at the rates in the settings.
void write_logits(ggml_tensor * logits);

}  // namespace emulator
