// The CPU's products on the caller's memory, for comparing with ggml's.
#include <algorithm>
#include <map>
#include <stdexcept>

#include "bridge/reply.h"
#include "cache/kernels/matmul.h"

using expertd::instruction_set;
using expertd::matmul;
using expertd::reply;

namespace {

const std::map<std::string, instruction_set> SETS = {
    { "general", instruction_set::general },
    { "avx2", instruction_set::avx2 },
    { "avx_vnni", instruction_set::avx_vnni },
    { "avx512", instruction_set::avx512 },
};

}  // namespace

// Those that run here.
EXPERTD_API const char * expertd_instruction_sets(const char * request) {
    return reply(request, [](const common_json &) {
        std::vector<std::string> names;
        for (const auto & [name, set] : SETS) {
            if (expertd::runs(set)) {
                names.push_back(name);
            }
        }
        return names;
    });
}

// out[row][i] = input[row] . weights[i]. One matmul takes the inputs in `batches`, and the weights `cut` rows at a time.
EXPERTD_API const char * expertd_multiply(const char * weights, const float * input, float * out, const char * request) {
    return reply(request, [=](const common_json & args) mutable {
        const auto type = static_cast<ggml_type>(args.at("type").get<int>());
        const auto set = SETS.at(args.at("instruction_set").get<std::string>());
        const auto width = args.at("width").get<int64_t>();
        const auto n_out = args.at("n_out").get<int64_t>();
        const auto cut = args.at("cut").get<int64_t>();
        if (!matmul::takes(type) || !expertd::runs(set)) {
            throw std::runtime_error("the CPU cannot multiply that");
        }
        const auto times = matmul::make(type, width, set);
        for (const auto & batch : args.at("batches")) {
            std::vector<const float *> rows(batch.get<size_t>());
            for (const float *& row : rows) {
                row = input;
                input += width;
            }
            times->set_input(rows.data(), rows.size());
            for (int64_t first = 0; first < n_out; first += cut) {
                times->multiply(weights + first * ggml_row_size(type, width), std::min(cut, n_out - first), out + first, n_out);
            }
            out += rows.size() * n_out;
        }
        return nullptr;
    });
}
