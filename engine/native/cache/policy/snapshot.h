#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace expertd {

// What a cache has learned. It does not depend on the cache's size, so it serves a resize, a warm start
// and the head of a log segment alike. An expert's key is layer * n_expert + expert.
struct snapshot {
    int32_t n_layer   = 0;
    int32_t n_expert  = 0;
    float   half_life = 1; // of the scores, in ticks of a layer's clock

    std::vector<float>    score;    // by key: decayed uses, as of the last one; 0 if never used
    std::vector<int64_t>  last_use; // by key: its layer's clock at that use
    std::vector<int64_t>  clock;    // by layer
    std::vector<uint32_t> carry;    // by layer: the part of a miss still owed to the CPU, in 1/65536
    std::vector<int32_t>  resident; // keys in the cache, the least recently used first

    snapshot() = default;
    snapshot(int32_t n_layer, int32_t n_expert, float half_life);

    bool empty() const { return n_layer == 0; }

    // Adds or drops the last layers: a model has more with an MTP head from another file.
    void resize(int32_t new_n_layer);

    // Turns the scores into about what another half-life would have made of the same uses.
    void rescale(float new_half_life);

    // The keys that `n_slots` slots should hold for these layers, the least recently used first: the
    // best residents, and then the best of the rest.
    std::vector<int32_t> choose(const std::vector<int32_t> & layers, int32_t n_expert_here, size_t n_slots) const;

    // Little endian: u32 version, n_layer, n_expert and the count of residents, f32 half_life, then the arrays.
    std::string encode() const;
    static snapshot decode(std::string_view bytes); // throws on damage
};

} // namespace expertd
