#include "policy.h"

#include "counters.h"
#include "zero_slots.h"

#include <algorithm>
#include <stdexcept>

namespace expertd {
namespace {

constexpr int32_t  max_experts = 4096;
constexpr uint64_t max_bytes   = uint64_t{ 1 } << 36; // of one expert's tensor; keeps sums within 64 bits

void require(bool holds) {
    if (!holds) {
        throw std::runtime_error("the layout of the experts is damaged");
    }
}

void check(const group_layout & group) {
    require(group.n_expert > 0 && group.n_expert <= max_experts && !group.layers.empty());
    require(group.split >= 0 && group.split_sum > 0 && group.split / group.split_sum <= 1);
    require(group.host_bytes <= group.device_host_bytes && group.device_host_bytes > 0);
    require(group.alignment > 0 && group.alignment < max_bytes);
    require(!group.tensor_bytes.empty() && group.tensor_bytes.size() <= 8);
    for (const uint64_t bytes : group.tensor_bytes) {
        require(bytes > 0 && bytes < max_bytes);
    }
}

int32_t n_zero(const cache_layout & layout, const cache_settings & settings) {
    return settings.has_zero_slots() ? zero_slots::count(layout.n_used) : 0;
}

// The most slots whose banks fit the group's part of the cache, or none if they cannot hold one token.
// A bank has one more slot, which is not the policy's.
int32_t count_slots(const cache_layout & layout, const group_layout & group, const cache_settings & settings) {
    const double size = std::min<uint64_t>(settings.size, layout.max_mib << 20);
    const double part = size * group.split / group.split_sum * group.host_bytes / group.device_host_bytes;
    const auto   fits = [&](int32_t n_slots) {
        uint64_t total = 0;
        for (const uint64_t bytes : group.tensor_bytes) {
            const uint64_t bank = bytes * (n_slots + n_zero(layout, settings) + 1);
            total += (bank + group.alignment - 1) / group.alignment * group.alignment;
        }
        return double(total) <= part;
    };
    int32_t n_slots = 0;
    for (int32_t stride = max_layers * max_experts; stride > 0; stride /= 2) {
        if (size_t(n_slots + stride) <= group.layers.size() * group.n_expert && fits(n_slots + stride)) {
            n_slots += stride;
        }
    }
    return n_slots >= layout.n_used ? n_slots : 0;
}

} // namespace

cache_policy::cache_policy(cache_layout layout, cache_settings settings) :
    layout_(std::move(layout)),
    settings_(std::move(settings)) {
    require(layout_.n_layer > 0 && layout_.n_layer <= max_layers && layout_.n_used > 0 && !layout_.groups.empty());
    group_of_.assign(layout_.n_layer, -1);
    slots_.resize(layout_.n_layer);
    for (const group_layout & group : layout_.groups) {
        check(group);
        for (const int32_t layer : group.layers) {
            require(layer >= 0 && layer < layout_.n_layer && group_of_[layer] < 0);
            group_of_[layer] = n_slots_.size();
        }
        n_slots_.push_back(count_slots(layout_, group, settings_));
    }
    reset();
}

void cache_policy::reset() {
    if (settings_.policy != "classlru" && !settings_.by_value()) {
        throw std::runtime_error("there is no cache policy named " + settings_.policy);
    }
    require(settings_.half_life() >= 1);
    groups_.clear();
    int32_t n_expert = 0;
    for (size_t i = 0; i < layout_.groups.size(); ++i) {
        const group_slots group{ layout_.groups[i], n_slots_[i], n_zero(layout_, settings_), slots_ };
        for (const int32_t layer : group.layout.layers) {
            slots_[layer].assign(group.layout.n_expert, group.n_slots);
        }
        groups_.emplace_back();
        if (group.n_slots > 0) {
            groups_.back() = settings_.by_value() ? make_value(group, settings_.half_life()) : make_classlru(group);
        }
        n_expert = std::max(n_expert, group.layout.n_expert);
    }
    loaded_ = snapshot(layout_.n_layer, n_expert, settings_.half_life());
}

bool cache_policy::serves(int32_t layer, int64_t n_tokens, int64_t n_used) const {
    const int32_t group = group_of(layer);
    return group >= 0 && n_tokens > 0 && n_tokens <= max_cached_batch &&
           std::min<int64_t>(n_tokens * n_used, layout_.groups[group].n_expert) <= n_slots_[group];
}

const decision & cache_policy::plan(const lookup & asked) {
    decision_.device_parts = 0;
    groups_[group_of_[asked.layer]]->plan(asked, settings_, decision_);
    return decision_;
}

void cache_policy::confirm(uint32_t accepted) {
    for (const auto & group : groups_) {
        if (group) {
            group->confirm(accepted);
        }
    }
}

bool cache_policy::adjust(const cache_settings & settings) {
    const bool same_slots = settings.size == settings_.size && settings.policy == settings_.policy &&
                            settings.has_cpu_part() == settings_.has_cpu_part() &&
                            settings.half_life() == settings_.half_life();
    if (same_slots) {
        settings_ = settings;
    }
    return same_slots;
}

snapshot cache_policy::save() const {
    snapshot result = loaded_;
    result.resident.clear();
    for (const auto & group : groups_) {
        if (group) {
            group->save(result);
        }
    }
    return result;
}

void cache_policy::load(snapshot hot) {
    reset();
    if (hot.empty()) {
        return;
    }
    if (hot.n_expert != loaded_.n_expert) {
        throw std::runtime_error("the hot set is from another model");
    }
    hot.resize(loaded_.n_layer);
    loaded_ = std::move(hot);
    loaded_.rescale(settings_.half_life());
    for (const auto & group : groups_) {
        if (group) {
            group->load(loaded_);
        }
    }
}

} // namespace expertd
