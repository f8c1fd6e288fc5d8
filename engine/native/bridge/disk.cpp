// The disk tier, for engine/worker/loading/weights/disk_tier.py.

#include "adapter/context.h"
#include "bridge/reply.h"
#include "cache/context/runtime.h"
#include "emulator/hooks.h"

using namespace expertd;

EXPERTD_API const char * expertd_disk_open(llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json & args) {
        std::vector<file_range> mappings;
        for (const common_json & each : args.at("mappings")) {
            mappings.push_back({ reinterpret_cast<char *>(each.at("address").get<uint64_t>()), each.at("size").get<uint64_t>(),
                                 each.at("file").get<int>(), each.at("offset").get<uint64_t>() });
        }
        common_json sizes = common_json::array();
        if (!ggml_emulator.skip_weights) {
            for (const auto & [size, count] : runtime_of(*ctx).disk.open(*ctx, mappings)) {
                sizes.push_back(std::vector<size_t>{ size, count });
            }
        }
        return sizes;
    });
}

EXPERTD_API const char * expertd_disk_held(llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json &) { return runtime_of(*ctx).disk.held_bytes(); });
}

EXPERTD_API const char * expertd_disk_set_room(llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json & args) {
        runtime_of(*ctx).disk.set_room(args.at("room").get<uint64_t>());
        return nullptr;
    });
}
