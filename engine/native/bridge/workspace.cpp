// A context's KV cache and compute buffers, for engine/worker/memory/.

#include "memory/workspace.h"

#include "bridge/reply.h"
#include "cache/context/live.h"

#include <algorithm>

using namespace expertd;

namespace {

workspace::sizes read_sizes(const common_json & args) {
    return { args.at("cells").get<uint32_t>(), args.at("chunk").get<uint32_t>(), args.at("lookahead").get<bool>() };
}

// For each of the named devices, then for the host.
common_json write_use(const workspace::use_by_type & by_type, const common_json & args) {
    const auto                  names = args.at("devices").get<std::vector<std::string>>();
    std::vector<workspace::use> uses(names.size() + 1);
    for (const auto & [type, use] : by_type) {
        ggml_backend_dev_t device = ggml_backend_buft_is_host(type) ? nullptr : ggml_backend_buft_get_device(type);
        workspace::use &   sum    = uses[std::find(names.begin(), names.end(), device ? ggml_backend_dev_name(device) : "") - names.begin()];
        sum = { sum.weights + use.weights, sum.kv + use.kv, sum.buffers + use.buffers, sum.cache + use.cache,
                sum.lookahead + use.lookahead, sum.scratch + use.scratch };
    }
    common_json result = common_json::array();
    for (const workspace::use & use : uses) {
        result.push_back(common_json(std::vector<size_t>{ use.weights, use.kv, use.buffers, use.cache, use.lookahead, use.scratch }));
    }
    return result;
}

} // namespace

EXPERTD_API const char * expertd_memory_use(const llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json & args) { return write_use(memory_use(*ctx), args); });
}

EXPERTD_API const char * expertd_is_movable(const llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json &) {
        return !movable_parts(ctx->get_memory()).empty() || !sharing_caches(ctx->get_memory()).empty();
    });
}

// Returns whether it can.
EXPERTD_API const char * expertd_spill(llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json & args) {
        if (const auto device_cells = args.at("device_cells").get<uint32_t>(); device_cells > 0) {
            spill(*ctx, device_cells);
        }
        return can_spill(*ctx);
    });
}

EXPERTD_API const char * expertd_finish_copies(llama_context * ctx, const char * request) {
    return reply(request, [&](const common_json &) {
        finish_copies(*ctx);
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_open(llama_context * ctx, const llama_context_params * made_with, const char * request) {
    return reply(request, [&](const common_json & args) {
        const llama_memory_params params{ made_with->type_k, made_with->type_v, made_with->swa_full, made_with->ctx_type, nullptr, false };
        const auto * opened = new workspace(*ctx, params, args.at("n_ctx").get<uint32_t>(), args.at("n_batch").get<uint32_t>(),
                                            args.at("device_cells").get<uint32_t>());
        return common_json{
            { "handle", address(opened) },
            { "movable", opened->full_cache() != nullptr },
            { "has_streams", opened->full_cache() && opened->full_cache()->get_n_stream() > 1 },
            { "mask_depth", opened->mask_depth() },
            { "attends_to_all", opened->attends_to_all() },
        };
    });
}

EXPERTD_API bool expertd_workspace_has_buffers(const workspace * space) { return space->has_buffers(); }

EXPERTD_API uint32_t expertd_workspace_used_cells(const workspace * space) { return used_cells(*space->full_cache()); }

EXPERTD_API const char * expertd_workspace_measure(workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        return write_use(space->measure(read_sizes(args), args.at("with_cache").get<bool>()), args);
    });
}

EXPERTD_API const char * expertd_workspace_resize_kv(workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        space->resize_kv(read_sizes(args));
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_reserve(workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        space->reserve(read_sizes(args));
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_keep_host_buffer(workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        space->keep_host_buffer(args.at("size").get<uint64_t>());
        return nullptr;
    });
}

// Returns the MiB that the cache is left with.
EXPERTD_API const char * expertd_workspace_borrow(workspace * space, live_cache * cache, const char * request) {
    return reply(request, [&](const common_json & args) {
        arenas &      lenders = cache->banks().lend(args.at("kept_part").get<double>());
        bytes_by_type buffer_sizes;
        for (const auto & [type, lender] : lenders) {
            buffer_sizes[type] = args.at("buffer_sizes").at(ggml_backend_dev_name(ggml_backend_buft_get_device(type))).get<uint64_t>();
        }
        space->borrow(read_sizes(args), lenders, buffer_sizes);
        return cache->banks().room() >> 20;
    });
}

EXPERTD_API const char * expertd_workspace_release(workspace * space, const char * request) {
    return reply(request, [&](const common_json &) {
        space->release();
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_narrow_attention(workspace * space, const char * request) {
    return reply(request, [&](const common_json &) {
        space->narrow_attention();
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_extent(const workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        const kv_extent found = extent(*space->full_cache(), args.at("sequences").get<std::vector<int>>(), args.at("more").get<uint32_t>());
        return std::vector<size_t>{ found.own, found.attended };
    });
}

EXPERTD_API const char * expertd_workspace_gather(workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        space->gather(args.at("sequences").get<std::vector<int>>(), args.at("free").get<uint32_t>());
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_rewind(workspace * space, const char * request) {
    return reply(request, [&](const common_json & args) {
        space->rewind(args.at("sequence").get<int>(), args.at("length").get<int>());
        return nullptr;
    });
}

EXPERTD_API const char * expertd_workspace_unwind(workspace * space, const char * request) {
    return reply(request, [&](const common_json &) {
        space->unwind();
        return nullptr;
    });
}

EXPERTD_API const char * expertd_free_bytes(const char * request) {
    return reply(request, [](const common_json & args) {
        std::vector<size_t> result;
        for (const std::string & name : args.at("devices").get<std::vector<std::string>>()) {
            size_t total;
            ggml_backend_dev_memory(ggml_backend_dev_by_name(name.c_str()), &result.emplace_back(), &total);
        }
        return result;
    });
}
