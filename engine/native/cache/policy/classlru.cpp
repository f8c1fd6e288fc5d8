#include "policy.h"
#include "selection.h"
#include "zero_slots.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <list>
#include <utility>

namespace expertd {
namespace {

// llama.cpp's policy, decision for decision. An expert's score is its count of uses, which halves every 128 tokens.
// A cached expert queues in the class floor(log2(score)) that it had at its last use. The victim is the head of one
// queue: the oldest, where each class up makes an age count half. A fixed share of the misses, the lowest scores,
// goes to the CPU once the cache is full.
class classlru final : public group_policy {
  public:
    explicit classlru(const group_slots & group) :
        group_(group),
        layers_(group.of.size()),
        zero_slots_(group.n_zero),
        selected_(group.layout.n_expert) {
        for (const int32_t layer : group.layout.layers) {
            layers_[layer].experts.resize(group.layout.n_expert);
        }
    }

    void plan(const lookup & asked, const cache_settings & settings, decision & out) override {
        layer_state & layer = layers_[asked.layer];
        out.filling         = n_filled_ < group_.n_slots;
        count_uses(asked);
        out.hits = selected_.experts().size() - misses_.size();

        const uint64_t share = asked.cpu_part && !out.filling ? std::lround(settings.cpu_share * whole) : 0;
        const uint64_t owed  = misses_.size() * share + layer.carry;
        layer.carry          = owed % whole;
        choose_for_cpu(layer, std::min<size_t>(owed / whole, misses_.size()), out.cpu);

        std::sort(misses_.begin(), misses_.end());
        out.uploads.clear();
        for (const int32_t expert : misses_) {
            const int32_t slot = n_filled_ < group_.n_slots ? n_filled_++ : evict(asked.layer);
            admit({ asked.layer, expert }, slot);
            out.uploads.push_back({ expert, slot });
        }
        layer.clock += asked.more_passes ? 0 : asked.n_tokens;
    }

    void save(snapshot & hot) const override {
        for (const int32_t layer : group_.layout.layers) {
            hot.clock[layer] = layers_[layer].clock;
            hot.carry[layer] = layers_[layer].carry;
            for (int32_t expert = 0; expert < group_.layout.n_expert; ++expert) {
                hot.score[layer * hot.n_expert + expert]    = layers_[layer].experts[expert].score;
                hot.last_use[layer * hot.n_expert + expert] = layers_[layer].experts[expert].last_use;
            }
        }
        // A class follows from a score, so the order within each queue is all there is to keep.
        for (const queue & each : queues_) {
            for (const key & cached : each) {
                hot.resident.push_back(cached.layer * hot.n_expert + cached.expert);
            }
        }
    }

    void load(const snapshot & hot) override {
        for (const int32_t layer : group_.layout.layers) {
            layers_[layer].clock = hot.clock[layer];
            layers_[layer].carry = hot.carry[layer];
            for (int32_t expert = 0; expert < group_.layout.n_expert; ++expert) {
                layers_[layer].experts[expert].score    = hot.score[layer * hot.n_expert + expert];
                layers_[layer].experts[expert].last_use = hot.last_use[layer * hot.n_expert + expert];
            }
        }
        for (const int32_t saved : hot.choose(group_.layout.layers, group_.layout.n_expert, group_.n_slots)) {
            admit({ saved / hot.n_expert, saved % hot.n_expert }, n_filled_++);
        }
    }

  private:
    static constexpr int      n_classes = 8;     // a score stays below 2^8 at this half-life
    static constexpr uint32_t whole     = 65536; // a share of 1

    struct key {
        int32_t layer, expert;
    };

    using queue = std::list<key>; // the least recently used first

    struct record {
        float           score    = 0;
        int64_t         last_use = -1;
        int             rank     = 0; // these two only while it is cached
        queue::iterator place;
    };

    struct layer_state {
        std::vector<record> experts;
        int64_t             clock = 0; // tokens
        uint32_t            carry = 0; // the fraction of a miss that the CPU is owed
    };

    static int class_of(float score) { return std::clamp(int(std::log2(std::max(score, 1.0f))), 0, n_classes - 1); }

    record & record_of(key which) { return layers_[which.layer].experts[which.expert]; }

    void count_uses(const lookup & asked) {
        layer_state & layer = layers_[asked.layer];
        selected_.read(asked);
        misses_.clear();
        for (const int32_t expert : selected_.experts()) {
            record & used = layer.experts[expert];
            used.score    = used.score * std::exp2((used.last_use - layer.clock) / classlru_half_life) + 1;
            used.last_use = layer.clock;
            if (group_.of[asked.layer][expert] < group_.n_slots) {
                queue & from = queues_[std::exchange(used.rank, class_of(used.score))];
                queues_[used.rank].splice(queues_[used.rank].end(), from, used.place);
            } else {
                misses_.push_back(expert);
            }
        }
    }

    // Moves them out of `misses_`. Where one finds no zero slot, the last of the chosen is tried in its place.
    void choose_for_cpu(const layer_state & layer, size_t count, std::vector<int32_t> & cpu) {
        std::sort(misses_.begin(), misses_.end(), [&](int32_t a, int32_t b) {
            return std::pair(layer.experts[a].score, a) < std::pair(layer.experts[b].score, b);
        });
        zero_slots_.release_all();
        for (size_t i = 0; i < count; ++i) {
            while (i < count && !zero_slots_.take(selected_.tokens_of(misses_[i]))) {
                std::swap(misses_[i], misses_[--count]);
            }
        }
        cpu.assign(misses_.begin(), misses_.begin() + count);
        misses_.erase(misses_.begin(), misses_.begin() + count);
    }

    void admit(key which, int32_t slot) {
        record & admitted = record_of(which);
        admitted.rank     = class_of(admitted.score);
        admitted.place    = queues_[admitted.rank].insert(queues_[admitted.rank].end(), which);
        group_.of[which.layer][which.expert] = slot;
    }

    // Spares what the current lookup needs. There is always another, since the cache serves only batches that fit.
    int32_t evict(int32_t current) {
        const auto is_free = [&](key each) { return each.layer != current || !selected_.tokens_of(each.expert); };
        key        victim{};
        double     oldest = -INFINITY;
        for (int rank = 0; rank < n_classes; ++rank) {
            if (const auto head = std::find_if(queues_[rank].begin(), queues_[rank].end(), is_free); head != queues_[rank].end()) {
                if (const double age = std::ldexp(layers_[head->layer].clock - record_of(*head).last_use, -rank); age > oldest) {
                    victim = *head;
                    oldest = age;
                }
            }
        }
        queues_[record_of(victim).rank].erase(record_of(victim).place);
        return std::exchange(group_.of[victim.layer][victim.expert], group_.n_slots);
    }

    const group_slots            group_;
    std::vector<layer_state>     layers_;
    std::array<queue, n_classes> queues_;
    int32_t                      n_filled_ = 0;

    // Of the current lookup.
    zero_slots           zero_slots_;
    selection            selected_;
    std::vector<int32_t> misses_;
};

} // namespace

std::unique_ptr<group_policy> make_classlru(const group_slots & group) { return std::make_unique<classlru>(group); }

} // namespace expertd
