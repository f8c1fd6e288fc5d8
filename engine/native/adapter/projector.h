// What expertd needs of a projector beyond mtmd.h. All of it may throw.
#pragma once

#include "mtmd.h"

namespace expertd {

// Without `with_weights` it can lay images out and be measured, but not encode.
mtmd::context_ptr open_projector(const char * path, const llama_model * model, const mtmd_context_params & params, bool with_weights);

// Unread weights still have their address space, which counts against a limit on memory.
void drop_weights(mtmd_context & projector);

// Below 1 for a projector whose images have one size.
int image_max_tokens(const mtmd_context & projector);

// Allocates the compute buffers for this chunk, which may be a placeholder. False if the device refused.
bool reserve_buffers(mtmd_context & projector, const mtmd_input_chunk & chunk);

// Weights and compute buffers.
std::map<ggml_backend_dev_t, size_t> held_bytes(const mtmd_context & projector);

// As mtmd_tokenize() would after this many images and tokens: some models number their images, or align them.
mtmd::input_chunks_ptr tokenize_image(const mtmd_context & projector, const mtmd_bitmap & image, uint32_t n_images, size_t n_tokens);

} // namespace expertd
