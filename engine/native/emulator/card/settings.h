// The emulated machine, as the EXPERTD_EMULATED_* variables describe it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "clock.h"
#include "faults.h"

namespace emulator {

// What the driver will pin of a program's own memory.
enum class Registers { all, anonymous, none };

struct Settings {
    size_t vram_bytes;  // of each device
    double pinned_gibs;
    double pageable_gibs;
    double cpu_gibs;  // 0: the CPU is not paced
    int devices;
    int threads;
    std::string description;
    size_t scratch_bytes;     // that each backend takes with its first graph
    bool scratch_grows;       // by what CUDA's kernels would take
    bool has_upload_queue;    // so that an upload does not wait for the graphs before it
    size_t max_buffer_bytes;
    size_t pinned_bytes;      // over all devices
    bool pinning_fails;       // past the cap; otherwise the memory is handed out unpinned
    Registers registers;
    std::string taken_file;   // holds the MiB that other programs have of each device
    Fault fault;
    int offload_min_batch;  // tokens

    // Of these speeds, 0 is no limit.
    double cpu_gflops;
    double ram_gibs;  // which the CPU and the uploads share
    double pin_gibs;
    double register_file_gibs;
    double register_gibs;  // of anonymous memory, with the first touch of its pages
    double read_gibs;      // of several threads that copy weights from the page cache
    double allocate_gibs;
    Duration copy_time;
    Duration launch_time;
    Duration cpu_split_time;
    Duration cpu_node_time;
    Duration cpu_matmul_time;
    double job_gibs;  // expertd's job, where the CPU's numbers above are ggml's graph's
    Duration job_time;
    std::string busy_file;  // holds how many times slower other programs make a job

    // The timing mode's.
    std::string routing_file;
    std::string clock_file;
    std::vector<double> acceptance;  // how often a head's draft is right up to its first token, its second, ...
    double vram_gibs;
    double device_gflops;
    Duration node_time;
    Duration matmul_time;
    Duration cpu_stall_time;
    Duration host_sort_time;  // 0: the server's own code takes as long as it does on this host

    bool times_only() const { return !routing_file.empty(); }
};

// Reads the environment on the first call. Throws std::invalid_argument, naming the variable, on a bad value.
const Settings & settings();

}  // namespace emulator
