#pragma once

struct ggml_cgraph;

namespace expertd {

// A model builds its shared expert after the routed ones. This moves it ahead of the wait for the CPU's rows.
void hoist_shared_experts(ggml_cgraph *);

} // namespace expertd
