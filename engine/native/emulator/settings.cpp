#include "settings.h"

#include <cstdlib>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ggml.h"

namespace emulator {
namespace {

constexpr double MIN_GIBS = 0.001;
constexpr double MAX_GIBS = 1e6;
constexpr long MAX_VRAM_MIB = 1L << 24;
constexpr int MAX_DEVICES = 15;  // ggml schedules over 16 backends, and the CPU is one of them

template <typename T> T read(const std::string & name, T fallback, T low, T high) {
    const std::string variable = "EXPERTD_EMULATED_" + name;
    const char * text = std::getenv(variable.c_str());
    if (text == nullptr || *text == '\0') {
        return fallback;
    }
    std::istringstream input(text);
    input.imbue(std::locale::classic());
    T value;
    char rest;
    if (input >> value && !(input >> rest) && low <= value && value <= high) {
        return value;
    }
    std::ostringstream message;
    message << variable << " is '" << text << "': set it to a " << (std::is_integral_v<T> ? "whole " : "")
            << "number from " << low << " to " << high;
    throw std::invalid_argument(message.str());
}

Settings read_all() {
    Settings s;
    s.vram_bytes = static_cast<size_t>(read("VRAM_MIB", 4096L, 1L, MAX_VRAM_MIB)) << 20;
    s.pinned_gibs = read("LINK_GIBS", 8.0, MIN_GIBS, MAX_GIBS);
    s.pageable_gibs = read("PAGEABLE_GIBS", s.pinned_gibs, MIN_GIBS, MAX_GIBS);
    s.cpu_gibs = read("CPU_GIBS", 0.0, 0.0, MAX_GIBS);
    s.devices = read("DEVICES", 1, 1, MAX_DEVICES);
    s.threads = read("THREADS", 1, 1, GGML_MAX_N_THREADS);
    return s;
}

}  // namespace

const Settings & settings() {
    static const Settings instance = read_all();
    return instance;
}

}  // namespace emulator
