#pragma once

#include "json.h"

#include <cstdint>
#include <exception>
#include <string>

#define EXPERTD_API extern "C" __attribute__((visibility("default")))

namespace expertd {

// Runs body(request) and returns {"value": ...} or {"error": "..."}: no exception may cross into Python.
// The text lives until this thread's next call of the same function.
template <typename Body>
const char * reply(const char * request, Body && body) {
    thread_local std::string text;
    common_json result = common_json::object();
    try {
        result["value"] = common_json(body(common_json::parse(request)));
    } catch (const std::exception & error) {
        result = common_json::object({ { "error", error.what() } });
    }
    text = result.dump_safe();
    return text.c_str();
}

// An object that Python holds travels as its address.
inline uint64_t address(const void * object) { return reinterpret_cast<uintptr_t>(object); }

} // namespace expertd
