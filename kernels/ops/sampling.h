// Samples one logits row's token, for the CPU and CUDA alike. All sums are integers, so their order is free.
//
// There are three stages: scan, gather and finish. In the first two, teams may take parts of the vocabulary
// side by side. A Team is one thread on a CPU, and a block on a GPU. It offers
//   each(count, action)         calls action(i) for this thread's share of 0 .. count - 1
//   largest(x), total(x)        over the team; they also make earlier writes visible to it
//   next_index(counter)         raises a counter that all teams share, and returns its old value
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
        part_tokens_((words_ + SAMPLE_PARTS - 1) / SAMPLE_PARTS * 32),
        state_(args.states[index]),
        candidates_(args.candidates + index * args.vocabulary),
        sampled_(args.samples[index]) {}

  // Finds a part's best tokens.
  INLINE void scan(int part) {
    const int first = part_start(part), count = part_start(part + 1) - first;
    for (int set = 0; set < TOKEN_SETS; set++) {  // a GPU thus reads them over the link only once
      const int start = set * words_ + first / 32;
      if (has(set)) team_.each((count + 31) / 32, [&](int i) { sets_[start + i] = host_sets_[start + i]; });
    }
    const u64 best = best_of(count, [&](int i) {
      const float logit = logits_[first + i];
      return (bits_of(logit) & 0x7F800000u) != 0x7F800000u ? candidate(logit, first + i) : SPOILED;
    });
    const u64 best_adjusted =
        output_.token_sets ? best_of(count, [&](int i) { return candidate(adjusted(first + i), first + i); })
                           : best;
    if (!team_.leads()) return;
    state_.best[part] = best;
    state_.best_adjusted[part] = best_adjusted;
    state_.powers[part] = 0;
    if (part == 0) state_.candidates = 0;
  }

  // Sums these parts' share of the softmax's denominator, and lists the tokens in them that may be drawn.
  INLINE void gather(int first_part, int end_part) {
    if (output_.alternatives < 0 && output_.temperature == 0) return;
    const int first = part_start(first_part), count = part_start(end_part) - first;
    const u64 best = best_part(state_.best);
    if (best == SPOILED) return;
    if (output_.alternatives >= 0) {
      u64 sum = 0;
      team_.each(count,
                 [&](int i) { sum += i64(exponential(logits_[first + i] - score_of(best)) * 0x1p40f); });
      sum = team_.total(sum);
      if (team_.leads()) state_.powers[first_part] = sum;
    }
    if (output_.temperature == 0) return;
    const u64 top = best_part(state_.best_adjusted), floor = top_k_floor();
    peak_ = score_of(top);
    team_.each(count, [&](int i) {
      const float logit = adjusted(first + i);
      const u64 own = candidate(logit, first + i);
      if ((relative(logit) >= -REACH && own >= floor) || own == top)
        candidates_[team_.next_index(state_.candidates)] = own;
    });
  }

  INLINE void finish() {
    const u64 best = best_part(state_.best);
    const int token =
        best == SPOILED ? -1 : choose(output_.token_sets ? best_part(state_.best_adjusted) : best);
    if (team_.leads()) sampled_.token = token;
    if (token >= 0 && output_.alternatives >= 0) report(best, output_.target >= 0 ? output_.target : token);
  }

 private:
  static constexpr u64 SPOILED = ~0ull;  // in place of a logit that is not finite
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

  INLINE u64 best_part(const u64* by_part) {
    return best_of(SAMPLE_PARTS, [&](int part) { return by_part[part]; });
  }

  INLINE int part_start(int part) const {
    return part * part_tokens_ < vocabulary_ ? part * part_tokens_ : vocabulary_;
  }

  // If top_k parts have a candidate that is at least this good, no worse one is among the top k.
  INLINE u64 top_k_floor() {
    if (output_.top_k <= 0 || output_.top_k > SAMPLE_PARTS) return 0;
    return best_of(SAMPLE_PARTS, [&](int part) {
      const u64 own = state_.best_adjusted[part];
      int as_good = 0;
      for (int i = 0; i < SAMPLE_PARTS; i++) as_good += state_.best_adjusted[part ^ i] >= own;
      return as_good >= output_.top_k ? own : 0;
    });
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
    if (output_.temperature == 0) return token_of(best);
    peak_ = score_of(best);
    count_ = state_.candidates;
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

  // Takes `best` out of its part, which alone must be scanned again.
  INLINE u64 next_best(u64 best) {
    if (best == 0) return 0;  // the vocabulary has no more
    const int part = token_of(best) / part_tokens_, first = part_start(part);
    const u64 rest = best_of(part_start(part + 1) - first, [&](int i) {
      const u64 other = candidate(logits_[first + i], first + i);
      return other < best ? other : 0;
    });
    if (team_.leads()) state_.best[part] = rest;
    return best_of(SAMPLE_PARTS, [&](int each) { return each == part ? rest : state_.best[each]; });
  }

  // Log-probabilities are the model's own, before any penalty, temperature or filter.
  INLINE void report(u64 best, int token) {
    const float peak = score_of(best);
    u64 sum = 0;
    team_.each(SAMPLE_PARTS, [&](int part) { sum += state_.powers[part]; });
    const float normalizer = logarithm(float(team_.total(sum)) * 0x1p-40f);
    if (team_.leads()) sampled_.logprob = logits_[token] - peak - normalizer;
    for (int rank = 0; rank < output_.alternatives; rank++) {
      if (rank > 0) best = next_best(best);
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
  const int part_tokens_;
  SampleState& state_;
  u64* const candidates_;
  SampledToken& sampled_;
  float peak_ = 0;
  int count_ = 0;
};
