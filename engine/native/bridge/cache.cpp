// The live cache, for engine/worker/cache/live.py, and replay, for engine/tools/replay.py.

#include "adapter/context.h"
#include "base64.hpp"
#include "bridge/reply.h"
#include "cache/context/layers.h"
#include "cache/context/live.h"
#include "cache/context/switches.h"
#include "cache/cpu/pool.h"
#include "cache/policy/replay.h"
#include "cache/uploads/gate.h"

using namespace expertd;

namespace {

constexpr size_t mib = 1 << 20;

cache_layout read_layout(const common_json & json) {
    cache_layout layout{ json.at("n_layer").get<int>(), json.at("n_used").get<int>(), {}, json.at("offload_from").get<int>() };
    for (const common_json & group : json.at("groups")) {
        layout.groups.push_back({
            group.at("device").get<int>(),
            group.at("n_expert").get<int>(),
            group.at("layers").get<std::vector<int>>(),
            group.at("split").get<double>(),
            group.at("split_sum").get<double>(),
            group.at("host_bytes").get<uint64_t>(),
            group.at("device_host_bytes").get<uint64_t>(),
            group.at("alignment").get<uint64_t>(),
            group.at("tensor_bytes").get<std::vector<size_t>>(),
        });
    }
    return layout;
}

// The layers from `first_of_head` on are an MTP head's.
common_json write_layout(const cache_layout & layout, int32_t first_of_head) {
    common_json          groups = common_json::array();
    std::vector<int32_t> head_layers;
    for (const group_layout & group : layout.groups) {
        std::copy(std::lower_bound(group.layers.begin(), group.layers.end(), first_of_head), group.layers.end(), std::back_inserter(head_layers));
        groups.push_back({
            { "device", group.device },
            { "n_expert", group.n_expert },
            { "layers", group.layers },
            { "split", group.split },
            { "split_sum", group.split_sum },
            { "host_bytes", group.host_bytes },
            { "device_host_bytes", group.device_host_bytes },
            { "alignment", group.alignment },
            { "tensor_bytes", group.tensor_bytes },
        });
    }
    return {
        { "n_layer", layout.n_layer },
        { "n_used", layout.n_used },
        { "groups", groups },
        { "offload_from", layout.offload_from },
        { "head_layers", head_layers },
    };
}

cache_settings read_settings(const common_json & args) {
    const common_json & json  = args.at("settings");
    const common_json & terms = json.at("terms");
    const uint64_t      size_mib = json.at("size_mib").get<uint64_t>();
    return {
        std::min(size_mib, json.at("room_mib").is_null() ? size_mib : json.at("room_mib").get<uint64_t>()) * mib,
        json.at("cpu_share").get<float>(),
        json.at("policy").get<std::string>(),
        { terms.at("upload_cost").get<float>(), terms.at("overlap").get<float>(), terms.at("half_life").get<float>(),
          terms.at("margin").get<float>(), terms.at("margin_per_use").get<float>(), terms.at("device_cost").get<float>(),
          terms.at("admission_cost").get<float>(), terms.at("divides").get<bool>(), terms.at("weighs_rows").get<bool>() },
        json.value("zero_slots", false),
    };
}

snapshot read_snapshot(const common_json & args) { return snapshot::decode(base64::decode(args.value("snapshot", ""))); }

std::string write_snapshot(const snapshot & hot) { return base64::encode(hot.encode()); }

} // namespace

EXPERTD_API const char * expertd_configure(const char * request) {
    return reply(request, [](const common_json & args) {
        disable(args.at("disable").get<std::vector<std::string>>());
        set_cpu_budget(args.at("cpus").get<int>());
        return nullptr;
    });
}

EXPERTD_API const char * expertd_cache_layout(const llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json &) {
        return write_layout(find_layout(ctx->get_model(), backends_of(*ctx)), llama_model_n_layer(&ctx->get_model()));
    });
}

EXPERTD_API const char * expertd_cache_open(llama_context * ctx, counters * counts, const char * request) {
    return reply(request, [&](const common_json & args) {
        if (args.at("counters_size").get<uint64_t>() != sizeof(counters)) {
            throw std::runtime_error("the engine's libraries are from another version of expertd: install it again");
        }
        const auto *         cache  = new live_cache(*ctx, *counts, args.at("margin_mib").get<uint64_t>() * mib);
        const cache_layout & layout = cache->layout();
        return common_json{
            { "handle", address(cache) },
            { "max_batch", cache->max_batch() },
            { "max_mib", layout.max_mib },
            { "pipeline_from", pipeline_from(layout.groups.empty() ? 0 : layout.groups[0].n_expert, layout.n_used) },
        };
    });
}

EXPERTD_API const char * expertd_cache_time_cpu(live_cache * cache, const char * request) {
    return reply(request, [&](const common_json &) { return cache->time_cpu(); });
}

EXPERTD_API const char * expertd_cache_save(const live_cache * cache, const char * request) {
    return reply(request, [&](const common_json &) { return write_snapshot(cache->save()); });
}

EXPERTD_API const char * expertd_cache_change(live_cache * cache, const char * request) {
    return reply(request, [&](const common_json & args) {
        common_json refusal = nullptr;
        try {
            cache->change(read_settings(args), read_snapshot(args), args.at("refills").get<bool>());
        } catch (const std::exception & error) {
            refusal = std::string(error.what());
        }
        return common_json{ { "refusal", refusal }, { "is_on", cache->is_on() }, { "max_batch", cache->max_batch() } };
    });
}

EXPERTD_API const void * expertd_cache_take_lookups(live_cache * cache, size_t * size) {
    const auto & lookups = cache->take_lookups();
    *size                = lookups.size() * sizeof(lookups[0]);
    return lookups.data();
}

// Slots by group, for any size: no device is needed.
EXPERTD_API const char * expertd_cache_slots(const char * request) {
    return reply(request, [](const common_json & args) {
        const cache_policy policy(read_layout(args.at("layout")), read_settings(args));
        common_json        slots = common_json::array();
        for (size_t i = 0; i < policy.layout().groups.size(); ++i) {
            slots.push_back(policy.n_slots(i));
        }
        return slots;
    });
}

// Starts from the request's snapshot, and returns the one that the lookups leave behind.
EXPERTD_API const char * expertd_replay(const char * lookups, outcome * out, const char * request) {
    return reply(request, [&](const common_json & args) {
        cache_policy policy(read_layout(args.at("layout")), read_settings(args));
        policy.load(read_snapshot(args));
        const size_t count = replay(policy, { lookups, args.at("size").get<uint64_t>() }, out, args.at("capacity").get<uint64_t>());
        return common_json{ { "count", count }, { "snapshot", write_snapshot(policy.save()) } };
    });
}
