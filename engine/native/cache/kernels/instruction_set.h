#pragma once

namespace expertd {

// Whose kernels may run, from the slowest up. ggml's own arithmetic does what they leave.
enum class instruction_set { general, avx2, avx_vnni, avx512 };

// Whether both the processor and the loaded CPU backend have it: a lesser backend caps our kernels too.
bool runs(instruction_set);

instruction_set fastest_instruction_set();

} // namespace expertd
