// Groups a batch's entries by expert, in linear time.
#pragma once

#include "kernels/offload/exchange.h"

class Grouper {
 public:
  // Fills groups (in order of first occurrence) and entries (ascending within a group).
  // Returns the number of groups, or -1 if an id is out of range.
  int group(const short* ids, int count, int experts, Group* groups, int* entries) {
    // Branches on "seen before" would be mispredicted half the time, so these loops have none.
    int distinct = 0;
    for (int i = 0; i < distinct_; i++) uses_[order_[i]] = 0;
    for (int entry = 0; entry < count; entry++) {
      const int expert = ids[entry];
      if (expert < 0 || expert >= experts) {
        distinct_ = distinct;
        return -1;
      }
      order_[distinct] = expert;
      distinct += uses_[expert]++ == 0;
    }
    distinct_ = distinct;
    for (int i = 0, first = 0; i < distinct; i++) {
      const int expert = order_[i];
      groups[i] = {expert, PRIMARY, first, uses_[expert]};
      cursor_[expert] = first;
      first += uses_[expert];
    }
    for (int entry = 0; entry < count; entry++) entries[cursor_[ids[entry]]++] = entry;
    return distinct;
  }

  bool routed(int expert) const { return uses_[expert] > 0; }

 private:
  int uses_[MAX_EXPERTS] = {};
  int cursor_[MAX_EXPERTS];
  int order_[MAX_EXPERTS + 1];
  int distinct_ = 0;
};
