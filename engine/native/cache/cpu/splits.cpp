#include "splits.h"

#include "../policy/layout.h"
#include "ggml-impl.h"

#include <algorithm>

namespace expertd {
namespace {

constexpr int64_t most_for_one_thread = 1 << 20; // numbers in an op's result

bool is_small(const ggml_tensor * node) {
    const bool multiplies = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID || node->op == GGML_OP_FLASH_ATTN_EXT;
    const bool is_skipped = ggml_op_is_empty(node->op) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE);
    return is_skipped || (!multiplies && ggml_nelements(node) <= most_for_one_thread);
}

bool reads(const ggml_tensor * node, const ggml_tensor * source) { return std::count(node->src, node->src + GGML_MAX_SRC, source); }

// Whether the nodes before `last` are there for it alone, so that a job stands for them all.
bool all_lead_to(ggml_cgraph * split, int last) {
    ggml_tensor ** const result = split->nodes + last, ** const end = split->nodes + split->n_nodes;
    for (ggml_tensor ** node = split->nodes; node < result; ++node) {
        const auto needs = [&](const ggml_tensor * other) { return reads(other, *node); };
        if (!ggml_op_is_empty((*node)->op) && (std::none_of(node + 1, result + 1, needs) || std::any_of(result + 1, end, needs))) {
            return false;
        }
    }
    return true;
}

std::vector<job_row> list_rows(const ffn_in_graph & found, const ggml_tensor * result) {
    const auto at = [](const ggml_tensor * tensor, size_t offset) { return static_cast<void *>(static_cast<char *>(tensor->data) + offset); };
    const ggml_tensor *  input = found.input, * ids = found.ids;
    std::vector<job_row> rows;
    for (int64_t token = 0; token < ids->ne[1]; ++token) {
        for (int64_t rank = 0; rank < ids->ne[0]; ++rank) {
            rows.push_back({ static_cast<float *>(at(input, token * input->nb[2] + rank % input->ne[1] * input->nb[1])),
                             *static_cast<int32_t *>(at(ids, token * ids->nb[1] + rank * ids->nb[0])),
                             static_cast<float *>(at(result, token * result->nb[2] + rank * result->nb[1])) });
            GGML_ASSERT(0 <= rows.back().expert && rows.back().expert < found.ffn.n_experts());
        }
    }
    return rows;
}

ggml_status compute_alone(ggml_backend_t cpu, ggml_cgraph * split, int n_threads) {
    set_threads(cpu, 1);
    const ggml_status status = ggml_backend_graph_compute(cpu, split);
    set_threads(cpu, n_threads);
    return status;
}

} // namespace

ggml_status compute_on_cpu(ggml_backend_t cpu, ggml_cgraph * split, pool & helpers, int n_threads) {
    if (std::all_of(split->nodes, split->nodes + split->n_nodes, is_small)) {
        return compute_alone(cpu, split, n_threads);
    }
    if (const std::optional<ggml_status> status = compute_as_job(cpu, split, helpers, n_threads)) {
        return *status;
    }
    helpers.rest();
    return ggml_backend_graph_compute(cpu, split);
}

std::optional<ggml_status> compute_as_job(ggml_backend_t cpu, ggml_cgraph * split, pool & helpers, int n_threads) {
    for (int last = split->n_nodes - 1; last >= 0; --last) {
        const ggml_tensor *               result = split->nodes[last];
        const std::optional<ffn_in_graph> found  = read_ffn(result);
        // The input and the ids are ready only if an earlier split has computed them.
        if (found && found->input->op == GGML_OP_NONE && found->ids->op == GGML_OP_NONE && found->ids->ne[1] <= max_cached_batch &&
            all_lead_to(split, last)) {
            helpers.run(found->ffn, list_rows(*found, result), n_threads);
            ggml_cgraph rest = *split;
            rest.nodes += last + 1;
            rest.n_nodes -= last + 1;
            return rest.n_nodes > 0 ? compute_alone(cpu, &rest, n_threads) : GGML_STATUS_SUCCESS;
        }
        if (!is_small(result)) {
            break;
        }
    }
    return std::nullopt;
}

void set_threads(ggml_backend_t cpu, int n_threads) {
    static const auto set = reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu)), "ggml_backend_set_n_threads"));
    set(cpu, n_threads);
}

} // namespace expertd
