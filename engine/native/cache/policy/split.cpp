#include "split.h"

#include <algorithm>
#include <cmath>

namespace expertd {
namespace {

// Only the shape of the costs is fixed. Their scale is measured, for each size of batch.
constexpr float rows_a_read = 3;     // the CPU multiplies this many in the time that it takes to read an expert
constexpr float device_read = 0.07f; // the device's time to compute an expert, in uploads

constexpr int cost_shift = 8, steps_an_octave = 16, code_of_one = 128;

} // namespace

float cpu_load_of(int32_t rows) { return std::max(1.0f, rows / rows_a_read); }

uint16_t split_terms::to_flags() const {
    const long code = std::clamp(std::lround(std::log2(upload_cost) * steps_an_octave) + code_of_one, 0L, 255L);
    return lookup_header::split | (blocking ? lookup_header::blocking : 0) | code << cost_shift;
}

split_terms split_terms::from_flags(uint16_t flags) {
    return { std::exp2(float((flags >> cost_shift) - code_of_one) / steps_an_octave), bool(flags & lookup_header::blocking) };
}

int32_t max_cpu_rows(int32_t n_expert, int32_t n_ids) { return std::min(n_ids, 6 * n_expert); }

bool can_split(const cache_policy & policy, int32_t layer) {
    const int32_t group = policy.group_of(layer);
    return group >= 0 && policy.n_slots(group) >= policy.layout().groups[group].n_expert;
}

split_plan plan_split(const cache_policy & policy, const lookup & asked, split_terms terms) {
    const int32_t        n_expert = policy.slots(asked.layer).size(), n_ids = asked.n_tokens * asked.n_used;
    std::vector<int32_t> rows(n_expert), misses;
    for (int32_t i = 0; i < n_ids; ++i) {
        rows[asked.ids[i]]++;
    }
    split_plan plan;
    for (int32_t expert = 0; expert < n_expert; ++expert) {
        if (rows[expert] > 0) {
            (policy.holds(asked.layer, expert) ? plan.hits : misses).push_back(expert);
        }
    }
    std::stable_sort(misses.begin(), misses.end(), [&](int32_t a, int32_t b) { return rows[a] < rows[b]; });

    // The device computes while the CPU does, even where its uploads block.
    const auto device_load = [&](size_t n_cpu) {
        const size_t n_uploads = misses.size() - n_cpu;
        return n_uploads + (terms.blocking ? 0 : device_read * (n_uploads + plan.hits.size()));
    };
    const auto time = [&](size_t n_cpu, float cpu_load) {
        const float device = terms.upload_cost * device_load(n_cpu);
        return terms.blocking ? device + cpu_load : std::max(device, cpu_load);
    };
    size_t n_cpu = 0;
    for (; n_cpu < misses.size(); ++n_cpu) {
        const int32_t more = rows[misses[n_cpu]];
        if (plan.cpu_rows + more > max_cpu_rows(n_expert, n_ids) ||
            time(n_cpu + 1, plan.cpu_load + cpu_load_of(more)) >= time(n_cpu, plan.cpu_load)) {
            break;
        }
        plan.cpu_rows += more;
        plan.cpu_load += cpu_load_of(more);
    }
    plan.device_load = device_load(n_cpu);
    plan.cpu.assign(misses.begin(), misses.begin() + n_cpu);
    plan.uploads.assign(misses.begin() + n_cpu, misses.end());
    std::sort(plan.cpu.begin(), plan.cpu.end());
    std::sort(plan.uploads.begin(), plan.uploads.end());
    return plan;
}

} // namespace expertd
