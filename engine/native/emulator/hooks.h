// What the emulated GPU changes outside its own backend. The patch defines this in ggml, all zero.
#pragma once

#include "ggml-backend.h"

struct ggml_emulator_work {
    double bytes, flops;
};

struct ggml_emulator_batch {
    uint32_t n_tokens;
    const int32_t * tokens;  // null for an image
    const int32_t * positions;
    const int8_t * outputs;
    bool is_head;  // an MTP head runs it, and not the model
};

struct ggml_emulator_hooks {
    ggml_status (*compute)(ggml_backend_t, ggml_cgraph *);  // in place of any backend's own
    int64_t (*now_ns)();                                    // in place of the steady clock
    bool skip_weights;                                      // the loader reads none, and a job computes nothing

    // Returns once the emulated CPU would have ended expertd's job on `n_experts` experts, and says how long that took.
    int64_t (*end_job)(int64_t start_ns, const ggml_emulator_work * by_expert, size_t n_experts);

    void (*begin_batch)(const ggml_emulator_batch &);  // null outside the timing mode

    // The timing mode has one thread, and these stand in for others. Otherwise they are null.
    // Runs a task at once, on a clock of its own that starts no earlier than asked, and returns its end.
    int64_t (*run_beside)(int64_t not_before_ns, void (*task)(void *), void * argument);
    void (*wait_until)(int64_t ns);
    void (*stage)(size_t bytes);  // in place of a memcpy to the pinned memory of the next upload
};

extern "C" __attribute__((visibility("default"))) ggml_emulator_hooks ggml_emulator;
