#include "costs.h"

#include <algorithm>
#include <fstream>
#include <utility>
#include <vector>

#include "../timing/batch.h"
#include "ggml-impl.h"
#include "settings.h"

namespace emulator {
namespace {

// Not ggml_nbytes, which counts the gaps in a view.
double size_of(const ggml_tensor * tensor) {
    return static_cast<double>(ggml_nelements(tensor)) * ggml_type_size(tensor->type) / ggml_blck_size(tensor->type);
}

// How many rows each expert of a MUL_MAT_ID is given. A negative id is a row that is left out.
std::vector<int> rows_by_expert(const ggml_tensor * node) {
    const ggml_tensor * ids = node->src[2];
    std::vector<int> rows(node->src[0]->ne[2]);
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        const auto * chosen = reinterpret_cast<const int32_t *>(static_cast<const char *>(ids->data) + token * ids->nb[1]);
        for (int64_t rank = 0; rank < ids->ne[0]; rank++) {
            if (chosen[rank] >= 0) {
                rows.at(chosen[rank])++;
            }
        }
    }
    rows.erase(std::remove(rows.begin(), rows.end(), 0), rows.end());
    return rows;
}

struct Attention {
    double keys;   // that each query meets
    double cells;  // that are read in all
};

// CUDA reads only the cells in a list, where it is given lists (fattn-common.cuh). For sparse attention it makes them
// from the mask, once that halves its work: one for each query, or for each tile of them (fattn.cu).
Attention attention_of(const ggml_tensor * node) {
    if (const ggml_tensor * lists = node->src[5]) {
        return {1.0 * lists->ne[0], 1.0 * lists->ne[0] * lists->ne[1]};
    }
    constexpr double TILE = 8, LEAST_SPARSE = 4096;
    const int64_t head_size = node->src[0]->ne[0];
    const double queries = node->src[0]->ne[1], cells = node->src[1]->ne[1], selected = node->op_params[4];
    const bool has_tiles = head_size == 256 && queries > TILE / 2;
    const double gathered = selected * (has_tiles ? TILE : std::min(queries, TILE));
    if (selected == 0 || (head_size != 256 && head_size < 512) || cells < std::max(LEAST_SPARSE, 2 * gathered)) {
        return {cells, cells};
    }
    return {has_tiles ? gathered : selected, std::min(cells, selected * queries)};
}

// The bytes that a node reads and writes, but for a MUL_MAT_ID's experts.
double traffic(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_GET_ROWS:
        case GGML_OP_ADD_ID:
        case GGML_OP_CPY:
            return 2 * size_of(node);
        case GGML_OP_SET_ROWS:
            return 2 * size_of(node->src[0]);
        case GGML_OP_MUL_MAT_ID:
            return size_of(node) + size_of(node->src[1]);
        case GGML_OP_FLASH_ATTN_EXT: {
            const double part = attention_of(node).cells / node->src[1]->ne[1];
            const double mask = node->src[3] ? size_of(node->src[3]) : 0;
            return size_of(node) + size_of(node->src[0]) + part * (size_of(node->src[1]) + size_of(node->src[2])) + mask;
        }
        default:
            double bytes = size_of(node);
            for (const ggml_tensor * source : node->src) {
                bytes += source != nullptr ? size_of(source) : 0;
            }
            return bytes;
    }
}

double flops(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:
            return 2.0 * ggml_nelements(node) * node->src[0]->ne[0];
        case GGML_OP_FLASH_ATTN_EXT:  // each query against each key, then the sum over the values
            return 2.0 * (ggml_nelements(node->src[0]) + ggml_nelements(node)) * attention_of(node).keys;
        default:
            return 0;
    }
}

Duration arithmetic_time(double operations, double gflops) {
    return gflops > 0 ? seconds(operations / gflops / 1e9) : Duration{};
}

// Reading and arithmetic overlap, so the slower one counts.
Duration roofline(double bytes, double gibs, double operations, double gflops) {
    return std::max(transfer_time(bytes, gibs), arithmetic_time(operations, gflops));
}

bool is_matmul(const ggml_tensor * node) { return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID; }

// Whether CUDA multiplies in tiles of rows (MMQ). It has other kernels for floats, and for a few tokens.
bool is_tiled(const ggml_tensor * node) {
    if (!is_matmul(node) || !ggml_is_quantized(node->src[0]->type)) {
        return false;
    }
    const bool has_few_row_kernel = node->src[0]->ne[0] % 256 == 0;
    return node->ne[node->op == GGML_OP_MUL_MAT ? 1 : 2] > (has_few_row_kernel ? 24 : 8);
}

int64_t count_tiles(int64_t rows, int64_t tile) { return (rows + tile - 1) / tile; }

// The smallest tile that needs no more tiles than the largest, as ggml_cuda_mmq_get_J_best chooses it.
int64_t tile_for(const ggml_tensor * weights, int64_t rows) {
    const bool has_all_sizes = weights->ne[1] % 128 == 0;
    int64_t tile = 8;
    while (count_tiles(rows, tile) > count_tiles(rows, 128)) {
        tile += !has_all_sizes ? tile : tile < 48 ? 8 : 16;
    }
    return tile;
}

// A tile unpacks all of its matrix and multiplies all of its rows, even empty ones. The unpacking's cost is fitted
// to an H100's times for gpt-oss's experts, with tiles of 8, 16 and 64 rows.
double tiled_flops(const ggml_tensor * node) {
    constexpr double UNPACKING_ROWS = 64;
    constexpr double RATED_TILE = 64;  // the one at which device_gflops is measured
    const ggml_tensor * weights = node->src[0];
    int64_t tile, n_tiles = 0;
    if (node->op == GGML_OP_MUL_MAT) {
        tile = tile_for(weights, node->ne[1]);
        n_tiles = count_tiles(node->ne[1], tile) * node->ne[2] * node->ne[3];
    } else {
        // CUDA takes the rows to be spread over the whole tensor, which for a cache's bank is every slot.
        tile = tile_for(weights, count_tiles(ggml_nrows(node), weights->ne[2]));
        for (const int rows : rows_by_expert(node)) {
            n_tiles += count_tiles(rows, tile);
        }
    }
    const double rated_rows = RATED_TILE * (tile + UNPACKING_ROWS) / (RATED_TILE + UNPACKING_ROWS);
    return 2.0 * weights->ne[0] * weights->ne[1] * rated_rows * n_tiles;
}

// Where ggml's threads spin on every core, whatever delivers a batch's tokens takes a core from one of them,
// and all wait for that one at a barrier. The first product of each batch pays for it.
Duration take_stall() {
    static uint64_t paid = 0;
    return std::exchange(paid, batch().n_steps) != batch().n_steps ? settings().cpu_stall_time : Duration{};
}

}  // namespace

bool does_work(const ggml_tensor * node) {
    return !ggml_op_is_empty(node->op) && !ggml_is_empty(node);
}

Duration device_time(const ggml_tensor * node) {
    const Settings & s = settings();
    const double experts = node->op == GGML_OP_MUL_MAT_ID ? rows_by_expert(node).size() * node->src[0]->nb[2] : 0;
    const double operations = is_tiled(node) ? tiled_flops(node) : flops(node);
    // A product quantizes its input in a kernel of its own, and then takes a while to reach its full speed.
    const Duration fixed = s.node_time + (is_matmul(node) ? s.matmul_time : Duration{});
    return fixed + roofline(traffic(node) + experts, s.vram_gibs, operations, s.device_gflops);
}

// It prefetches, so all of its arithmetic overlaps the reading.
CpuWork job_work(const ggml_emulator_work * by_expert, size_t n_experts) {
    const Settings & s = settings();
    CpuWork work{s.job_time};
    for (size_t i = 0; i < n_experts; i++) {
        work.time += roofline(by_expert[i].bytes, s.job_gibs, by_expert[i].flops, s.cpu_gflops);
        work.bytes += by_expert[i].bytes;
    }
    if (int slowdown = 1; !s.busy_file.empty() && std::ifstream(s.busy_file) >> slowdown) {
        work.time *= slowdown;
    }
    return work;
}

CpuGraph::CpuGraph() : CpuWork{settings().cpu_split_time} {}

void CpuGraph::add(const ggml_tensor * node) {
    const Settings & s = settings();
    time += s.cpu_node_time;
    if (s.times_only()) {  // otherwise the host's own time stands for all but the experts
        bytes += traffic(node);
        time += roofline(traffic(node), s.cpu_gibs, node->op == GGML_OP_MUL_MAT_ID ? 0 : flops(node), s.cpu_gflops);
    }
    if (node->op == GGML_OP_MUL_MAT_ID) {
        const ggml_tensor * experts = node->src[0];
        const std::vector<int> rows_of_each = rows_by_expert(node);
        if (!rows_of_each.empty()) {  // the threads start cold, and at the end all wait for the slowest
            time += s.cpu_matmul_time + take_stall();
        }
        for (const int rows : rows_of_each) {
            bytes += experts->nb[2];
            // ggml does not prefetch, so only the first row's arithmetic overlaps the reading.
            const Duration row = arithmetic_time(2.0 * experts->ne[0] * experts->ne[1], s.cpu_gflops);
            time += std::max(transfer_time(experts->nb[2], s.cpu_gibs), row) + (rows - 1) * row;
        }
    }
}

}  // namespace emulator
