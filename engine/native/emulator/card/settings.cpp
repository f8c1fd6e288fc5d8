#include "settings.h"

#include <cstdlib>
#include <locale>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ggml.h"

namespace emulator {
namespace {

constexpr double MIN_GIBS = 0.001;
constexpr double MAX_SPEED = 1e7;
constexpr long MAX_VRAM_MIB = 1L << 24;
constexpr int MAX_DEVICES = 15;  // ggml schedules over 16 backends, and the CPU is one of them

const std::string PREFIX = "EXPERTD_EMULATED_";

std::string read_text(const std::string & name, const char * fallback = "") {
    const char * text = std::getenv((PREFIX + name).c_str());
    return text == nullptr || *text == '\0' ? fallback : text;
}

template <typename T> T read(const std::string & name, T fallback, T low, T high) {
    const std::string text = read_text(name);
    if (text.empty()) {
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
    message << PREFIX << name << " is '" << text << "': set it to a " << (std::is_integral_v<T> ? "whole " : "")
            << "number from " << low << " to " << high;
    throw std::invalid_argument(message.str());
}

size_t read_mib(const std::string & name, long fallback, long low) {
    return static_cast<size_t>(read(name, fallback, low, MAX_VRAM_MIB)) << 20;
}

double read_speed(const std::string & name) {
    return read(name, 0.0, 0.0, MAX_SPEED);
}

Duration read_microseconds(const std::string & name) {
    return seconds(read(name, 0.0, 0.0, 1e6) / 1e6);
}

Registers read_registers() {
    const std::map<std::string, Registers> choices = {
        {"all", Registers::all}, {"anonymous", Registers::anonymous}, {"none", Registers::none}};
    const std::string text = read_text("REGISTERS", "all");
    if (choices.count(text) == 0) {
        throw std::invalid_argument(PREFIX + "REGISTERS is '" + text + "': set it to all, anonymous or none");
    }
    const char * allowed = std::getenv("GGML_CUDA_REGISTER_HOST");  // as CUDA reads it
    return allowed != nullptr && std::atoi(allowed) != 0 ? choices.at(text) : Registers::none;
}

std::vector<double> read_acceptance() {
    const std::string text = read_text("ACCEPTANCE", "0");
    std::istringstream input(text + ",");
    input.imbue(std::locale::classic());
    std::vector<double> rates;
    do {
        double rate;
        char comma;
        if (!(input >> rate >> comma) || comma != ',' || rate < 0 || rate > (rates.empty() ? 1 : rates.back())) {
            throw std::invalid_argument(PREFIX + "ACCEPTANCE is '" + text + "': set it to rates that fall from at most 1, as in 0.8,0.6,0.4");
        }
        rates.push_back(rate);
    } while (input.peek() != EOF);
    return rates;
}

Settings read_all() {
    Settings s;
    s.vram_bytes = read_mib("VRAM_MIB", 4096, 1);
    s.pinned_gibs = read("LINK_GIBS", 8.0, MIN_GIBS, MAX_SPEED);
    s.pageable_gibs = read("PAGEABLE_GIBS", s.pinned_gibs, MIN_GIBS, MAX_SPEED);
    s.cpu_gibs = read_speed("CPU_GIBS");
    s.devices = read("DEVICES", 1, 1, MAX_DEVICES);
    s.threads = read("THREADS", 1, 1, GGML_MAX_N_THREADS);
    s.scratch_bytes = read_mib("SCRATCH_MIB", 0, 0);
    s.scratch_grows = read("SCRATCH_GROWS", 0, 0, 1);
    s.has_upload_queue = read("UPLOAD_QUEUE", 0, 0, 1);
    s.max_buffer_bytes = read_mib("MAX_BUFFER_MIB", MAX_VRAM_MIB, 1);
    s.pinned_bytes = read_mib("PINNED_MIB", MAX_VRAM_MIB, 0);
    s.pinning_fails = read("PINNED_FAILS", 0, 0, 1);
    s.registers = read_registers();
    s.taken_file = read_text("TAKEN_FILE");
    s.fault = parse_fault(read_text("FAIL"));
    const char * min_batch = std::getenv("GGML_OP_OFFLOAD_MIN_BATCH");
    s.offload_min_batch = min_batch != nullptr ? std::atoi(min_batch) : 32;  // as CUDA reads it

    s.cpu_gflops = read_speed("CPU_GFLOPS");
    s.ram_gibs = read_speed("RAM_GIBS");
    s.pin_gibs = read_speed("PIN_GIBS");
    s.register_file_gibs = read_speed("REGISTER_FILE_GIBS");
    s.register_gibs = read_speed("REGISTER_GIBS");
    s.read_gibs = read_speed("READ_GIBS");
    s.allocate_gibs = read_speed("ALLOCATE_GIBS");
    s.copy_time = read_microseconds("COPY_US");
    s.launch_time = read_microseconds("LAUNCH_US");
    s.cpu_split_time = read_microseconds("CPU_SPLIT_US");
    s.cpu_node_time = read_microseconds("CPU_NODE_US");
    s.cpu_matmul_time = read_microseconds("CPU_MATMUL_US");
    s.job_gibs = read("JOB_GIBS", s.cpu_gibs, 0.0, MAX_SPEED);
    s.job_time = read_microseconds("JOB_US");
    s.busy_file = read_text("BUSY_FILE");

    s.routing_file = read_text("ROUTING");
    s.clock_file = read_text("CLOCK_FILE");
    s.acceptance = read_acceptance();
    s.vram_gibs = read_speed("VRAM_GIBS");
    s.device_gflops = read_speed("DEVICE_GFLOPS");
    s.node_time = read_microseconds("NODE_US");
    s.matmul_time = read_microseconds("MATMUL_US");
    s.cpu_stall_time = read_microseconds("CPU_STALL_US");
    s.host_sort_time = read_microseconds("HOST_SORT_US");
    if (!s.clock_file.empty() && !s.times_only()) {
        throw std::invalid_argument(PREFIX + "CLOCK_FILE is for the timing mode: unset it, or set " + PREFIX + "ROUTING");
    }
    s.description = "emulated " + read_text("CARD", "GPU") +
                    (s.times_only() ? ", simulated timing: it computes nothing" : ", computing on the CPU");
    return s;
}

}  // namespace

const Settings & settings() {
    static const Settings instance = read_all();
    return instance;
}

}  // namespace emulator
