#include "ids/text_table.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/cpu.h"
#include "common/errors.h"
#include "common/random.h"

namespace ft {
namespace {

constexpr int kFewestSlotBits = 8;
constexpr size_t kTextsPerRound = 32;

uint32_t hash_of(std::string_view text) { return derive(std::hash<std::string_view>()(text), 0) >> 32; }
uint32_t hash_in(uint64_t slot) { return slot >> 32; }
int64_t number_in(uint64_t slot) { return static_cast<int64_t>(slot & UINT32_MAX) - 1; }

}  // namespace

TextTable::TextTable() { resize(kFewestSlotBits); }

Texts TextTable::release() {
  memory_.reset();
  resize(kFewestSlotBits);
  return std::exchange(texts_, {});
}

void TextTable::resize(int slot_bits) {
  const uint64_t num_old = memory_ ? uint64_t{1} << slot_bits_ : 0, mask = (uint64_t{1} << slot_bits) - 1;
  const auto old = std::exchange(memory_, std::make_unique<Allocation>(sizeof(uint64_t) << slot_bits));
  slot_bits_ = slot_bits;
  for (uint64_t i = 0; i < num_old; ++i) {
    const uint64_t slot = static_cast<const uint64_t*>(old->data())[i];
    if (slot == 0) continue;
    uint64_t at = home_of(hash_in(slot));
    while (slots()[at] != 0) at = (at + 1) & mask;
    slots()[at] = slot;
  }
}

// The slot that holds the text, or the empty one where it belongs.
uint64_t* TextTable::find_slot(uint32_t hash, std::string_view text) const {
  const uint64_t mask = (uint64_t{1} << slot_bits_) - 1;
  for (uint64_t at = home_of(hash);; at = (at + 1) & mask) {
    const uint64_t slot = slots()[at];
    if (slot == 0 || (hash_in(slot) == hash && texts_[number_in(slot)] == text)) return slots() + at;
  }
}

int64_t TextTable::likely_number(uint32_t hash) const {
  const uint64_t mask = (uint64_t{1} << slot_bits_) - 1;
  uint64_t at = home_of(hash);
  while (slots()[at] != 0 && hash_in(slots()[at]) != hash) at = (at + 1) & mask;
  return std::max<int64_t>(0, number_in(slots()[at]));
}

// A look-up is three dependent cache misses, so each is prefetched for a round of texts.
void TextTable::number(std::span<const int64_t> offsets, std::span<const char> bytes, bool add,
                       std::span<int64_t> out) {
  if (offsets.size() != out.size() + 1 || offsets.front() < 0 || offsets.back() > std::ssize(bytes) ||
      !std::ranges::is_sorted(offsets)) {
    reject("The offsets of the texts must ascend within their bytes.");
  }
  for (size_t first = 0; first < out.size(); first += kTextsPerRound) {
    const size_t count = std::min(kTextsPerRound, out.size() - first);
    std::string_view text[kTextsPerRound];
    uint32_t hash[kTextsPerRound];
    int64_t likely[kTextsPerRound];
    for (size_t i = 0; i < count; ++i) {
      text[i] = {bytes.data() + offsets[first + i], bytes.data() + offsets[first + i + 1]};
      prefetch(slots() + home_of(hash[i] = hash_of(text[i])));
    }
    for (size_t i = 0; i < count; ++i) prefetch(texts_.offsets.data() + (likely[i] = likely_number(hash[i])));
    for (size_t i = 0; i < count; ++i) prefetch(texts_.bytes.data() + texts_.offsets[likely[i]]);
    for (size_t i = 0; i < count; ++i) {
      uint64_t* const slot = find_slot(hash[i], text[i]);
      out[first + i] = *slot == 0 && add ? texts_.size() : number_in(*slot);
      if (*slot != 0 || !add) continue;
      if (texts_.size() == kMostTexts) reject("There are over ", kMostTexts, " distinct ids, which is the limit.");
      texts_.bytes.insert(texts_.bytes.end(), text[i].begin(), text[i].end());
      texts_.offsets.push_back(std::ssize(texts_.bytes));
      *slot = uint64_t{hash[i]} << 32 | static_cast<uint64_t>(texts_.size());
      if (2 * texts_.size() > int64_t{1} << slot_bits_) resize(slot_bits_ + 1);
    }
  }
}

}  // namespace ft
