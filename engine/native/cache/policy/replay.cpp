#include "replay.h"

#include "split.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace expertd {
namespace {

void require(bool holds) {
    if (!holds) {
        throw std::runtime_error("a lookup is damaged, or is from another model");
    }
}

lookup_header take_lookup(const cache_policy & policy, std::string_view & bytes, std::vector<int32_t> & ids) {
    lookup_header head;
    require(bytes.size() >= sizeof(head));
    std::memcpy(&head, bytes.data(), sizeof(head));
    const size_t size = sizeof(head) + head.n_ids * sizeof(uint16_t);
    require(bytes.size() >= size && policy.group_of(head.layer) >= 0 && head.n_tokens > 0 && head.n_ids > 0);
    require((head.n_tokens > max_cached_batch && !(head.flags & lookup_header::split)) || head.n_ids % head.n_tokens == 0);

    const size_t n_expert = policy.slots(head.layer).size();
    ids.resize(head.n_ids);
    for (size_t i = 0; i < ids.size(); ++i) {
        uint16_t id;
        std::memcpy(&id, bytes.data() + sizeof(head) + i * sizeof(id), sizeof(id));
        require(id < n_expert);
        ids[i] = id;
    }
    bytes.remove_prefix(size);
    return head;
}

outcome through_cache(cache_policy & policy, const lookup_header & head, const std::vector<int32_t> & ids) {
    const bool cpu_part = policy.settings().has_cpu_part() && !policy.layout().offloads(head.n_tokens) &&
                          !(head.flags & lookup_header::no_cpu_part);
    const decision & d = policy.plan({ head.layer, head.n_tokens, head.n_ids / head.n_tokens, ids.data(), cpu_part,
                                       bool(head.flags & lookup_header::more_passes), cpu_part && head.flags & lookup_header::divisible,
                                       head.last_tokens(lookup_header::drafted_shift) });
    return { head.layer, head.n_tokens, head.n_ids, uint16_t(d.hits), uint16_t(d.uploads.size()),
             uint16_t(d.cpu.size()), cpu_part ? path::shared : path::cached, d.filling, 0, uint16_t(d.later.size()), uint16_t(d.device_parts) };
}

outcome split_batch(const cache_policy & policy, const lookup_header & head, const std::vector<int32_t> & ids) {
    const split_plan plan = plan_split(policy, { head.layer, head.n_tokens, head.n_ids / head.n_tokens, ids.data(), true },
                                       split_terms::from_flags(head.flags));
    return { head.layer, head.n_tokens, head.n_ids, uint16_t(plan.hits.size()), uint16_t(plan.uploads.size()),
             uint16_t(plan.cpu.size()), path::split, false, uint16_t(plan.cpu_rows) };
}

outcome past_cache(const cache_policy & policy, const lookup_header & head, std::vector<int32_t> & ids) {
    std::sort(ids.begin(), ids.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    if (!policy.layout().offloads(head.n_tokens)) {
        return { head.layer, head.n_tokens, head.n_ids, 0, 0, uint16_t(ids.size()), path::on_cpu, false };
    }
    // The first device takes the batch, and copies what its own cache holds instead of uploading it.
    const bool     local = policy.layout().groups[policy.group_of(head.layer)].device == 0;
    const uint16_t hits  = std::count_if(ids.begin(), ids.end(), [&](int32_t id) { return local && policy.holds(head.layer, id); });
    return { head.layer, head.n_tokens, head.n_ids, hits, uint16_t(ids.size() - hits), 0, path::offloaded, false };
}

} // namespace

size_t replay(cache_policy & policy, std::string_view lookups, outcome * out, size_t capacity) {
    std::vector<int32_t> ids;
    size_t               count = 0;
    while (!lookups.empty()) {
        require(count < capacity);
        const lookup_header head = take_lookup(policy, lookups, ids);
        if (head.flags & lookup_header::split && can_split(policy, head.layer)) {
            out[count++] = split_batch(policy, head, ids);
        } else if (policy.serves(head.layer, head.n_tokens, head.n_ids / head.n_tokens)) {
            out[count++] = through_cache(policy, head, ids);
        } else {
            out[count++] = past_cache(policy, head, ids);
        }
        if (head.flags & lookup_header::ends_drafts && !(head.flags & lookup_header::split)) {
            policy.confirm(~head.last_tokens(lookup_header::rejected_shift));
        }
    }
    return count;
}

} // namespace expertd
