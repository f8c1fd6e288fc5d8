#pragma once

#include "ggml-backend.h"
#include "ggml-cpp.h"

#include <map>
#include <memory>
#include <vector>

struct llama_context;

namespace expertd {

// Owns the memory of the expert cache's banks, a buffer for each, so that it outlives a llama_moe_cache. A cache of
// another size then takes its experts from the old banks, on the device, and uploads only what they lack.
class bank_store {
  public:
    // No old bank is kept beside a new one that would leave a device less than `margin` bytes free.
    bank_store(llama_context & ctx, size_t margin) : ctx_(ctx), margin_(margin) {}

    // Notes where the context's cache has each expert. Call it before that cache goes.
    void remember();

    // Gives the context's new cache its banks, with the experts that its policy holds, and frees the old ones.
    // Returns the bytes uploaded. If it throws, that cache must go, and what is left still serves the next.
    size_t fill();

  private:
    // Layers that share their experts may each have a tensor for them, so an expert goes by its address on the host.
    struct place {
        const ggml_tensor * weights;
        int32_t             expert, slot;
    };

    using slot_map = std::multimap<const char *, place>;

    struct contents;
    struct bank {
        ggml_tensor             tensor;  // a copy, since the original goes with its cache
        ggml_backend_buffer_ptr buffer;
        slot_map                slots;
    };

    std::vector<contents>   read_cache() const;
    ggml_backend_buffer_ptr allocate(const std::vector<contents> &, size_t index);
    void                    move(const contents &, ggml_backend_buffer_ptr);

    llama_context &                     ctx_;
    const size_t                        margin_;
    std::map<const ggml_tensor *, bank> banks_; // by the host weights of their first layer
};

} // namespace expertd
