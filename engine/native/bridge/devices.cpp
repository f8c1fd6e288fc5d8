// ggml's backend registry, which the Python bindings leave out.
#include <regex>

#include "bridge/reply.h"
#include "common.h"
#include "ggml-backend.h"

using expertd::address;
using expertd::reply;

// Returns the names of those that started.
EXPERTD_API const char * expertd_load_backends(const char * request) {
    return reply(request, [](const common_json & args) {
        if (ggml_backend_reg_count() == 0) {
            ggml_backend_load_all_from_path(args.at("folder").get<std::string>().c_str());
        }
        common_json names = common_json::array();
        for (size_t i = 0; i < ggml_backend_reg_count(); i++) {
            names.push_back(ggml_backend_reg_name(ggml_backend_reg_get(i)));
        }
        return names;
    });
}

EXPERTD_API const char * expertd_load_backend(const char * request) {
    return reply(request, [](const common_json & args) {
        return ggml_backend_reg_by_name(args.at("name").get<std::string>().c_str()) != nullptr ||
               ggml_backend_load(args.at("path").get<std::string>().c_str()) != nullptr;
    });
}

// False when no server answers there.
EXPERTD_API const char * expertd_add_rpc_server(const char * request) {
    return reply(request, [](const common_json & args) {
        ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
        if (rpc == nullptr) {
            return false;
        }
        const auto connect = reinterpret_cast<ggml_backend_reg_t (*)(const char *)>(
            ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
        ggml_backend_reg_t server = connect(args.at("endpoint").get<std::string>().c_str());
        if (server != nullptr) {
            ggml_backend_register(server);
        }
        return server != nullptr;
    });
}

// Only what can be asked without opening a device, which takes some hundred MiB of a card.
EXPERTD_API const char * expertd_devices(const char * request) {
    return reply(request, [](const common_json &) {
        common_json devices = common_json::array();
        for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
            ggml_backend_dev_t device = ggml_backend_dev_get(i);
            const auto type = ggml_backend_dev_type(device);
            devices.push_back({
                { "name", ggml_backend_dev_name(device) },
                { "address", address(device) },
                { "backend", ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)) },
                { "description", ggml_backend_dev_description(device) },
                { "gpu", type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU },
                { "integrated", type == GGML_BACKEND_DEVICE_TYPE_IGPU },
            });
        }
        return devices;
    });
}

// With CUDA, this opens the device.
EXPERTD_API const char * expertd_device_memory(ggml_backend_dev_t device, const char * request) {
    return reply(request, [device](const common_json &) {
        ggml_backend_dev_props props;
        ggml_backend_dev_get_props(device, &props);
        return common_json::object({
            { "can_pin", props.caps.host_buffer },
            { "free", props.memory_free },
            { "total", props.memory_total },
        });
    });
}

// The card's PCI address, or "" if its backend gives none. With CUDA, this opens the device.
EXPERTD_API const char * expertd_device_id(ggml_backend_dev_t device, const char * request) {
    return reply(request, [device](const common_json &) {
        ggml_backend_dev_props props;
        ggml_backend_dev_get_props(device, &props);
        return std::string(props.device_id ? props.device_id : "");
    });
}

// With Vulkan, this opens the device.
EXPERTD_API const char * expertd_buffer_type(ggml_backend_dev_t device, const char * request) {
    return reply(request, [device](const common_json &) {
        ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
        return common_json::object({ { "name", ggml_backend_buft_name(type) }, { "address", address(type) } });
    });
}

// ggml_type by name.
EXPERTD_API const char * expertd_types(const char * request) {
    return reply(request, [](const common_json &) {
        common_json types = common_json::object();
        for (int type = 0; type < GGML_TYPE_COUNT; type++) {
            if (const char * name = ggml_type_name(static_cast<ggml_type>(type))) {
                types[name] = type;
            }
        }
        return types;
    });
}

// In the dialect that llama.cpp matches tensor names with.
EXPERTD_API const char * expertd_is_regex(const char * request) {
    return reply(request, [](const common_json & args) {
        try {
            std::regex compiled(args.at("pattern").get<std::string>());
            return true;
        } catch (const std::regex_error &) {
            return false;
        }
    });
}

// Without a lasting pool, ggml sets its threads up again for each CPU split: once in every layer.
EXPERTD_API const char * expertd_attach_threads(llama_context * context, const char * request) {
    return reply(request, [context](const common_json & args) {
        common_params params;
        params.cpuparams.n_threads = args.at("threads").get<int>();
        params.cpuparams_batch.n_threads = args.at("threads_batch").get<int>();
        (new common_threadpools)->init(context, params);  // like the context, it lasts until the process ends
        return nullptr;
    });
}
