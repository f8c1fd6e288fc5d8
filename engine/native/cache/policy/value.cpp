#include "policy.h"
#include "selection.h"
#include "split.h"
#include "zero_slots.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace expertd {
namespace {

constexpr int32_t none = -1;

// A layer's time, in the CPU's time for one expert. The device computes the CPU's rows too, and drops them.
struct layer_time {
    const value_terms &  terms;
    const group_layout & layout;
    size_t               n_misses, n_experts;
    bool                 divides;
    float                more_rows = 0; // what the CPU's experts take beyond that, for having many rows

    layer_time without(float rows) const { return { terms, layout, n_misses, n_experts, divides, more_rows - rows }; }

    float with(size_t uploads) const {
        if (divides) {
            return with(uploads, best_parts(uploads));
        }
        const float device = terms.upload_cost * uploads + terms.device_cost * n_experts, cpu = n_misses - uploads + more_rows;
        return device + cpu - terms.overlap * std::min(device, cpu);
    }

    // The first products run beside the upload of the last matrices. The last product waits for a divided miss's neurons.
    float with(size_t uploads, int32_t parts) const {
        const float down = float(layout.tensor_bytes.back()) / layout.expert_bytes(), products = terms.device_cost * n_experts;
        const float sent = uploads + float(layout.divided_bytes(parts)) / layout.expert_bytes(), cpu = n_misses - sent + more_rows;
        const float link = terms.upload_cost * sent, first_links = link - terms.upload_cost * down * (uploads + (parts > 0));
        const float ready = std::max(link, first_links + (1 - down) * products);
        return parts ? std::max(ready, cpu) + down * products : std::max(ready + down * products, cpu);
    }

    int32_t best_parts(size_t uploads) const {
        int32_t best = 0;
        for (int32_t parts = 1; divides && uploads < n_misses && parts < neuron_parts; ++parts) {
            best = with(uploads, parts) < with(uploads, best) ? parts : best;
        }
        return best;
    }
};

// Decides for each miss: it is uploaded if its recent uses beat those of the weakest cached expert by
// enough to pay for the upload. Where that is the cheaper way, the CPU computes it all the same, and it is
// uploaded in the background. The link then takes as much of one more miss as it has time for.
// A layer's clock ticks once a step, since a batch reads an expert once. A drafted token's use counts only once it is
// accepted, so until then its miss can take only the place of an expert that its earlier uses beat.
class value_policy final : public group_policy {
  public:
    value_policy(const group_slots & group, float half_life) :
        group_(group),
        half_life_(half_life),
        layers_(group.of.size()),
        zero_slots_(group.n_zero),
        selected_(group.layout.n_expert) {
        for (const int32_t layer : group.layout.layers) {
            layers_[layer].experts.resize(group.layout.n_expert);
        }
    }

    void plan(const lookup & asked, const cache_settings & settings, decision & out) override {
        out.filling = n_filled_ < group_.n_slots;
        out.uploads.clear();
        out.cpu.clear();
        out.later.clear();
        count_uses(asked);
        out.hits = selected_.experts().size() - misses_.size();

        zero_slots_.release_all();
        layer_time time{ settings.terms, group_.layout, misses_.size(), selected_.experts().size(), settings.terms.divides && asked.divisible };
        const auto more_rows = [&](int32_t expert) {
            return settings.terms.weighs_rows ? cpu_load_of(__builtin_popcount(selected_.tokens_of(expert))) - 1 : 0;
        };
        for (const miss & each : misses_) {
            time.more_rows += more_rows(each.expert);
        }
        for (const auto [expert, recent] : misses_) {
            // What one more upload adds. Below 0 where it is the cheaper way, or hides behind the CPU's work.
            const float extra = time.without(more_rows(expert)).with(out.uploads.size() + 1) - time.with(out.uploads.size());
            const bool  full  = n_filled_ == group_.n_slots;
            const float aside = settings.terms.admission_cost;
            const bool  later = full && asked.cpu_part && aside > 0 && aside < extra;
            const bool  pays  = !full || !asked.cpu_part || (time.divides && extra < 0) ||
                               pays_back(asked.layer, recent, settings.terms, later ? aside : extra);
            int32_t &   slot  = group_.of[asked.layer][expert];
            if ((!pays || later) && zero_slots_.take(selected_.tokens_of(expert))) {
                out.cpu.push_back(expert);
                if (pays) {
                    slot = evict(victim_layer(asked.layer));
                    out.later.push_back({ expert, slot });
                }
            } else {
                slot = full ? evict(victim_layer(asked.layer)) : n_filled_++;
                out.uploads.push_back({ expert, slot });
                time.more_rows -= more_rows(expert);
            }
            if (holds(asked.layer, expert)) {
                layers_[asked.layer].cached.push_back(expert);
                record & its = layers_[asked.layer].experts[expert];
                its          = its.score == 0 ? make_record(1, -1) : its; // as weak as a snapshot lets a cached expert be
            }
        }
        out.device_parts = time.best_parts(out.uploads.size());
        std::sort(out.uploads.begin(), out.uploads.end(), [](placed a, placed b) { return a.expert < b.expert; });

        layers_[asked.layer].stale = true;
        layers_[asked.layer].clock += !asked.more_passes;
    }

    void confirm(uint32_t accepted) override {
        for (const drafted_use & use : drafted_) {
            if (use.tokens & accepted) {
                count_use(use.layer, use.expert, use.clock);
                layers_[use.layer].stale = true;
            }
        }
        drafted_.clear();
    }

    void save(snapshot & hot) const override {
        for (const int32_t layer : group_.layout.layers) {
            hot.clock[layer] = layers_[layer].clock;
            for (int32_t expert = 0; expert < group_.layout.n_expert; ++expert) {
                const int32_t key = layer * hot.n_expert + expert;
                hot.score[key]    = layers_[layer].experts[expert].score;
                hot.last_use[key] = layers_[layer].experts[expert].last_use;
                if (holds(layer, expert)) {
                    hot.resident.push_back(key);
                }
            }
        }
        const auto age = [&](int32_t key) { return hot.clock[key / hot.n_expert] - hot.last_use[key]; };
        std::stable_sort(hot.resident.begin(), hot.resident.end(), [&](int32_t a, int32_t b) { return age(a) > age(b); });
    }

    void load(const snapshot & hot) override {
        for (const int32_t layer : group_.layout.layers) {
            layers_[layer].clock = hot.clock[layer];
            for (int32_t expert = 0; expert < group_.layout.n_expert; ++expert) {
                const int32_t key              = layer * hot.n_expert + expert;
                layers_[layer].experts[expert] = make_record(hot.score[key], hot.last_use[key]);
            }
        }
        for (const int32_t key : hot.choose(group_.layout.layers, group_.layout.n_expert, group_.n_slots)) {
            group_.of[key / hot.n_expert][key % hot.n_expert] = n_filled_++;
            layers_[key / hot.n_expert].cached.push_back(key % hot.n_expert);
        }
    }

  private:
    struct record {
        float   score    = 0;
        int64_t last_use = -1;
        double  rank     = -INFINITY; // log2 of the score as of clock 0, so that time never changes the order
    };

    struct layer_state {
        std::vector<record>  experts;
        std::vector<int32_t> cached; // in no order
        int64_t              clock   = 0;
        int32_t              weakest = none; // of the cached ones; the lowest of equals
        bool                 stale   = true; // `weakest` must be found again
    };

    struct miss {
        int32_t expert;
        float   uses;
    };

    // Of an expert that only drafted tokens chose.
    struct drafted_use {
        int32_t  layer, expert;
        uint32_t tokens;
        int64_t  clock;
    };

    record make_record(float score, int64_t last_use) const {
        return { score, last_use, std::log2(score) + last_use / double(half_life_) };
    }

    bool holds(int32_t layer, int32_t expert) const { return group_.of[layer][expert] < group_.n_slots; }

    double log_uses(int32_t layer, int32_t expert) const {
        return layers_[layer].experts[expert].rank - layers_[layer].clock / double(half_life_);
    }

    float uses(int32_t layer, int32_t expert) const { return std::exp2(float(log_uses(layer, expert))); }

    float count_use(int32_t layer, int32_t expert, int64_t clock) {
        record & its = layers_[layer].experts[expert];
        its          = make_record(std::exp2(float(its.rank - clock / double(half_life_))) + 1, clock);
        return its.score;
    }

    // Leaves the misses in order, the most used first.
    void count_uses(const lookup & asked) {
        layer_state & layer = layers_[asked.layer];
        selected_.read(asked);
        misses_.clear();
        for (const int32_t expert : selected_.experts()) {
            const bool  is_sure = selected_.tokens_of(expert) & ~asked.drafted;
            const float recent  = is_sure ? count_use(asked.layer, expert, layer.clock) : uses(asked.layer, expert);
            if (!is_sure) {
                drafted_.push_back({ asked.layer, expert, selected_.tokens_of(expert), layer.clock });
            }
            if (!holds(asked.layer, expert)) {
                misses_.push_back({ expert, recent });
            }
        }
        std::sort(misses_.begin(), misses_.end(), [](miss a, miss b) { return std::pair(b.uses, a.expert) < std::pair(a.uses, b.expert); });
        layer.stale = true;
    }

    // High counts are noisier, so a stronger victim takes a wider margin.
    bool pays_back(int32_t layer, float recent, const value_terms & terms, float extra) {
        const int32_t loser  = victim_layer(layer);
        const float   lost   = uses(loser, layers_[loser].weakest);
        const float   margin = terms.margin * std::copysign(std::sqrt(std::abs(extra)), extra) * (1 + terms.margin_per_use * lost);
        return recent - lost > margin;
    }

    // The layer of the weakest cached expert that the current lookup does not need. There is one
    // whenever that lookup has a miss, because the cache serves only batches whose experts fit.
    int32_t victim_layer(int32_t current) {
        int32_t best = none;
        double  low  = INFINITY;
        for (const int32_t layer : group_.layout.layers) {
            if (layers_[layer].stale) {
                find_weakest(layer, layer == current);
            }
            if (layers_[layer].weakest != none && log_uses(layer, layers_[layer].weakest) < low) {
                best = layer;
                low  = log_uses(layer, layers_[layer].weakest);
            }
        }
        return best;
    }

    void find_weakest(int32_t layer, bool spare_selected) {
        layer_state & state = layers_[layer];
        double        low   = INFINITY;
        state.weakest       = none;
        state.stale         = false;
        for (const int32_t expert : state.cached) {
            const double rank = state.experts[expert].rank;
            if (std::pair(rank, expert) < std::pair(low, state.weakest) && !(spare_selected && selected_.tokens_of(expert))) {
                state.weakest = expert;
                low           = rank;
            }
        }
    }

    int32_t evict(int32_t layer) {
        layer_state & state = layers_[layer];
        state.stale         = true;
        state.cached.erase(std::find(state.cached.begin(), state.cached.end(), state.weakest));
        return std::exchange(group_.of[layer][state.weakest], group_.n_slots);
    }

    const group_slots        group_;
    const float              half_life_;
    std::vector<layer_state> layers_;
    int32_t                  n_filled_ = 0;
    std::vector<drafted_use> drafted_; // of the current step

    // Of the current lookup.
    zero_slots        zero_slots_;
    selection         selected_;
    std::vector<miss> misses_;
};

} // namespace

std::unique_ptr<group_policy> make_value(const group_slots & group, float half_life) {
    return std::make_unique<value_policy>(group, half_life);
}

} // namespace expertd
