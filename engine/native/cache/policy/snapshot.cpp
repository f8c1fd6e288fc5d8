#include "snapshot.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <tuple>

namespace expertd {
namespace {

constexpr uint32_t format_version = 1;
constexpr float    max_score      = 1e6;
constexpr int64_t  max_clock      = int64_t{ 1 } << 62; // leaves room to count on

void require(bool holds) {
    if (!holds) {
        throw std::runtime_error("the hot set is damaged");
    }
}

template <typename T>
void put(std::string & bytes, const std::vector<T> & values) {
    bytes.append(reinterpret_cast<const char *>(values.data()), values.size() * sizeof(T));
}

template <typename T>
std::vector<T> take(std::string_view & bytes, uint64_t count) {
    require(count <= bytes.size() / sizeof(T));
    std::vector<T> values(count);
    bytes.copy(reinterpret_cast<char *>(values.data()), count * sizeof(T));
    bytes.remove_prefix(count * sizeof(T));
    return values;
}

template <typename Order>
void sort_by(std::vector<int32_t> & keys, Order && order) {
    std::sort(keys.begin(), keys.end(), [&](int32_t a, int32_t b) { return order(a) < order(b); });
}

} // namespace

snapshot::snapshot(int32_t n_layer, int32_t n_expert, float half_life) :
    n_layer(n_layer),
    n_expert(n_expert),
    half_life(half_life),
    score(n_layer * n_expert),
    last_use(n_layer * n_expert, -1),
    clock(n_layer),
    carry(n_layer) {}

void snapshot::resize(int32_t new_n_layer) {
    n_layer              = new_n_layer;
    const int32_t n_keys = n_layer * n_expert;
    score.resize(n_keys);
    last_use.resize(n_keys, -1);
    clock.resize(n_layer);
    carry.resize(n_layer);
    resident.erase(std::remove_if(resident.begin(), resident.end(), [&](int32_t key) { return key >= n_keys; }), resident.end());
}

void snapshot::rescale(float new_half_life) {
    if (new_half_life != half_life) {
        for (float & uses : score) {
            uses = uses > 0 ? 1 + (uses - 1) * new_half_life / half_life : 0;
        }
        half_life = new_half_life;
    }
}

std::vector<int32_t> snapshot::choose(const std::vector<int32_t> & layers, int32_t n_expert_here, size_t n_slots) const {
    std::vector<size_t> rank(score.size()); // 0 where not resident
    for (size_t i = 0; i < resident.size(); ++i) {
        rank[resident[i]] = i + 1;
    }
    std::vector<int32_t> keys;
    std::vector<float>   worth(score.size());
    for (const int32_t layer : layers) {
        for (int32_t key = layer * n_expert; key < layer * n_expert + n_expert_here; ++key) {
            if (score[key] > 0) {
                keys.push_back(key);
                worth[key] = std::log2(score[key]) - (clock[layer] - last_use[key]) / half_life;
            }
        }
    }
    sort_by(keys, [&](int32_t key) { return std::tuple(rank[key] == 0, -worth[key], key); });
    keys.resize(std::min(keys.size(), n_slots));
    sort_by(keys, [&](int32_t key) { return std::tuple(rank[key], last_use[key], key); });
    return keys;
}

std::string snapshot::encode() const {
    std::string bytes;
    if (!empty()) {
        put<uint32_t>(bytes, { format_version, uint32_t(n_layer), uint32_t(n_expert), uint32_t(resident.size()) });
        put<float>(bytes, { half_life });
        put(bytes, score);
        put(bytes, last_use);
        put(bytes, clock);
        put(bytes, carry);
        put(bytes, resident);
    }
    return bytes;
}

snapshot snapshot::decode(std::string_view bytes) {
    snapshot result;
    if (bytes.empty()) {
        return result;
    }
    const auto head = take<uint32_t>(bytes, 4);
    if (head[0] > format_version) {
        throw std::runtime_error("the hot set is from a newer expertd");
    }
    const uint64_t n_keys = uint64_t{ head[1] } * head[2];
    require(n_keys > 0);
    result.n_layer   = head[1];
    result.n_expert  = head[2];
    result.half_life = take<float>(bytes, 1)[0];
    result.score     = take<float>(bytes, n_keys);
    result.last_use  = take<int64_t>(bytes, n_keys);
    result.clock     = take<int64_t>(bytes, head[1]);
    result.carry     = take<uint32_t>(bytes, head[1]);
    result.resident  = take<int32_t>(bytes, head[3]);
    require(bytes.empty() && result.half_life >= 1 && result.half_life <= max_score);

    for (uint64_t key = 0; key < n_keys; ++key) {
        const float   score = result.score[key];
        const int64_t clock = result.clock[key / head[2]];
        require(score == 0 || (score >= 1 && score <= max_score));
        require(result.last_use[key] >= -1 && result.last_use[key] <= clock && clock >= 0 && clock < max_clock);
        require(result.carry[key / head[2]] < 65536);
    }
    std::vector<bool> seen(n_keys);
    for (const int32_t key : result.resident) {
        require(key >= 0 && uint64_t(key) < n_keys && !seen[key] && result.score[key] > 0);
        seen[key] = true;
    }
    return result;
}

} // namespace expertd
