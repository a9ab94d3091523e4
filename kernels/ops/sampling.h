// Samples one logits row's token, for the CPU and CUDA alike. All sums are integers, so their order is free.
//
// A Team is the threads that share the work: one on a CPU, a block on a GPU. It offers
//   each(count, action)         calls action(i) for this thread's share of 0 .. count - 1
//   largest(x), total(x)        over the team; they also make earlier writes visible to it
//   next_index()                counts up from 0 across the team
//   leads()                     true for one thread
#pragma once

#include "kernels/ops/dense.h"

// A candidate is a score and a token in one word. The larger is the better: ties go to the lower token.
INLINE u64 candidate(float score, int token) {
  const u32 bits = bits_of(score + 0.0f);
  return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~u32(token);
}

INLINE int token_of(u64 candidate) { return ~u32(candidate); }

INLINE float score_of(u64 candidate) {
  const u32 key = candidate >> 32;
  return from_bits(key >> 31 ? key & 0x7FFFFFFFu : ~key);
}

INLINE u64 larger(u64 a, u64 b) { return a > b ? a : b; }

INLINE u32 scramble(u32 word) {
  word = (word ^ (word >> 16)) * 0x85EBCA6Bu;
  word = (word ^ (word >> 13)) * 0xC2B2AE35u;
  return word ^ (word >> 16);
}

template <class Team>
class TokenSampler {
 public:
  INLINE TokenSampler(Team& team, const SampleArgs& args, const LogitsRow& output, i64 index)
      : team_(team),
        output_(output),
        vocabulary_(args.vocabulary),
        logits_(args.logits + index * args.vocabulary),
        bias_(args.bias + index * args.vocabulary),
        words_((args.vocabulary + 31) / 32),
        host_sets_(args.token_sets + index * TOKEN_SETS * words_),
        sets_(args.near_sets + index * TOKEN_SETS * words_),
        candidates_(args.candidates + index * args.vocabulary),
        sampled_(args.samples[index]) {}

  INLINE void run() {
    for (int set = 0; set < TOKEN_SETS; set++) {  // a GPU thus reads them over the link only once
      if (has(set))
        team_.each(words_, [&](int i) { sets_[set * words_ + i] = host_sets_[set * words_ + i]; });
    }
    constexpr u64 spoiled = ~0ull;
    const u64 best = best_of(vocabulary_, [&](int token) {
      const bool finite = (bits_of(logits_[token]) & 0x7F800000u) != 0x7F800000u;
      return finite ? candidate(logits_[token], token) : spoiled;
    });
    const int token = best == spoiled ? -1 : choose(best);
    if (team_.leads()) sampled_.token = token;
    if (token >= 0 && output_.alternatives >= 0) report(best, output_.target >= 0 ? output_.target : token);
  }

 private:
  // A tally counts candidates in its low bits, and sums their weights above those.
  static constexpr u64 COUNT_MASK = MAX_VOCABULARY - 1;
  // The Gumbel noise below spans less than this, so a token further from the peak is never drawn.
  static constexpr float REACH = 20.0f;

  template <class Candidate>
  INLINE u64 best_of(int count, Candidate candidate_at) {
    u64 best = 0;
    team_.each(count, [&](int i) { best = larger(best, candidate_at(i)); });
    return team_.largest(best);
  }

  INLINE bool has(int set) const { return output_.token_sets >> set & 1; }
  INLINE bool is_in(int set, int token) const {
    return has(set) && sets_[set * words_ + token / 32] >> token % 32 & 1;
  }

  INLINE float adjusted(int token) const {
    const float logit = logits_[token];
    if (!output_.token_sets) return logit;
    if (has(ALLOWED_TOKENS) && !is_in(ALLOWED_TOKENS, token)) return from_bits(0xFF800000u);  // -infinity
    const float repeated =
        logit > 0 ? logit / output_.repetition_penalty : logit * output_.repetition_penalty;
    return (is_in(SEEN_TOKENS, token) ? repeated : logit) +
           (is_in(BIASED_TOKENS, token) ? bias_[token] : 0.0f);
  }

  INLINE int choose(u64 best) {
    if (output_.token_sets)
      best = best_of(vocabulary_, [&](int token) { return candidate(adjusted(token), token); });
    if (output_.temperature == 0) return token_of(best);

    peak_ = score_of(best);
    u64 found = 0;
    team_.each(vocabulary_, [&](int token) {
      const float logit = adjusted(token);
      if (!(relative(logit) >= -REACH) && token != token_of(best)) return;
      candidates_[team_.next_index()] = candidate(logit, token);
      found++;
    });
    count_ = team_.total(found);

    u64 floor = candidate(peak_ - 2 * REACH * output_.temperature, MAX_VOCABULARY);
    if (output_.top_k > 0 && output_.top_k < count_) {
      floor = highest_floor(floor, best, [&](u64 tally) { return int(tally & COUNT_MASK) >= output_.top_k; });
    }
    if (output_.top_p < 1) {
      const float wanted = output_.top_p * float(tally_from(floor) / MAX_VOCABULARY);
      floor = highest_floor(floor, best, [&](u64 tally) { return float(tally / MAX_VOCABULARY) >= wanted; });
    }
    return token_of(best_of(count_, [&](int i) {
      const float logit = relative(score_of(candidates_[i]));
      const bool allowed = candidates_[i] >= floor && exponential(logit) >= output_.min_p;
      return allowed || candidates_[i] == best ? with_noise(logit, token_of(candidates_[i])) : 0;
    }));
  }

  INLINE float relative(float logit) const { return (logit - peak_) / output_.temperature; }

  // The largest of these is a sample of the softmax: the Gumbel-max rule.
  INLINE u64 with_noise(float logit, int token) const {
    const u32 random = scramble(scramble(token + u32(output_.noise)) ^ u32(output_.noise >> 32));
    const float uniform = (to_float(random >> 9) + 0.5f) * 0x1p-23f;
    return candidate(logit - logarithm(-logarithm(uniform)), token);
  }

  INLINE u64 tally_from(u64 floor) {
    u64 tally = 0;
    team_.each(count_, [&](int i) {
      if (candidates_[i] < floor) return;
      tally +=
          u64(u32(exponential(relative(score_of(candidates_[i]))) * 0x1p23f + 0.5f)) * MAX_VOCABULARY + 1;
    });
    return team_.total(tally);
  }

  // Bisects for a floor that keeps the fewest candidates whose tally is enough.
  template <class Enough>
  INLINE u64 highest_floor(u64 low, u64 best, Enough enough) {
    u64 high = best + 1;
    for (int too_few = 0, plenty = count_; plenty > too_few + 1 && low + 1 < high;) {
      const u64 middle = low + (high - low) / 2, tally = tally_from(middle);
      (enough(tally) ? low : high) = middle;
      (enough(tally) ? plenty : too_few) = tally & COUNT_MASK;
    }
    return low;
  }

  // Log-probabilities are the model's own, before any penalty, temperature or filter.
  INLINE void report(u64 best, int token) {
    const float peak = score_of(best);
    u64 sum = 0;
    team_.each(vocabulary_, [&](int i) { sum += i64(exponential(logits_[i] - peak) * 0x1p40f); });
    const float normalizer = logarithm(float(team_.total(sum)) * 0x1p-40f);
    if (team_.leads()) sampled_.logprob = logits_[token] - peak - normalizer;
    for (int rank = 0; rank < output_.alternatives; rank++) {
      if (rank > 0) {
        best = best_of(vocabulary_, [&](int i) {
          const u64 other = candidate(logits_[i], i);
          return other < best ? other : 0;
        });
      }
      if (team_.leads()) sampled_.alternatives[rank] = {token_of(best), score_of(best) - peak - normalizer};
    }
  }

  Team& team_;
  const LogitsRow output_;
  const int vocabulary_;
  const float* const logits_;
  const float* const bias_;
  const int words_;  // of a token set
  const u32* const host_sets_;
  u32* const sets_;
  u64* const candidates_;
  SampledToken& sampled_;
  float peak_ = 0;
  int count_ = 0;
};
