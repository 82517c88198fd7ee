// popops::topKWithPermutation. The host radix-sorts; the cost is that of PopLibs' bitonic network.
#include "model.hpp"

#include <cstring>
#include <popops/TopK.hpp>

namespace ipu_host {
namespace {

unsigned ceilLog2(std::size_t n) {
  unsigned log = 0;
  while ((std::size_t{1} << log) < n)
    ++log;
  return log;
}

// lib/popops/BitonicTopK.cpp, topKImpl: merge m takes 1 + min(m, log k) compare-and-swap steps. Each moves the keys
// and positions between tiles, and the sequence halves once runs of k are sorted.
Cost bitonicCost(std::size_t batch, std::size_t n, std::size_t k, unsigned tiles) {
  constexpr std::size_t kBytesEach = 8, kCyclesEach = 8, kVertexCycles = 200;
  Cost cost{1, 0, kSyncCycles}; // Numbering the positions.
  const unsigned logK = ceilLog2(k);
  for (unsigned merge = 0, merges = ceilLog2(n); merge < merges; ++merge) {
    const std::size_t steps = 1 + std::min(merge, logK), share = ceilDiv(batch * n, tiles);
    cost.computeSets += steps;
    cost.exchangedBytes += tiles > 1 ? steps * batch * n * kBytesEach : 0;
    cost.cycles += steps * (kSyncCycles + kVertexCycles + share * (kBytesEach / 4 + kCyclesEach));
    n = merge >= logK ? ceilDiv(n, 2) : n;
  }
  return cost;
}

// Unsigned integers in the order of the keys. Both zeros get one rank.
std::uint32_t rankOf(float key) {
  std::uint32_t bits;
  key += 0.0f;
  std::memcpy(&bits, &key, sizeof bits);
  return bits ^ (-(bits >> 31) | 0x80000000u);
}
std::uint32_t rankOf(int key) { return static_cast<std::uint32_t>(key) ^ 0x80000000u; }
std::uint32_t rankOf(unsigned key) { return key; }

struct Item {
  std::uint32_t rank, position;
};

// A stable sort. Two radix passes take the highest bits in which the ranks differ: enough that few items agree in all
// of them, and those few are then put right.
void sortByRank(Item *items, Item *spare, std::size_t count) {
  constexpr unsigned kMostBits = 12, kFew = 24;
  std::uint32_t lowest = ~0u, highest = 0;
  for (std::size_t i = 0; i < count; ++i)
    lowest = std::min(lowest, items[i].rank), highest = std::max(highest, items[i].rank);
  if (lowest >= highest)
    return;
  const unsigned span = ceilLog2(std::size_t{highest - lowest} + 1);
  const unsigned bits = std::min({kMostBits, ceilLog2(count) / 2 + 4, (span + 1) / 2});
  const unsigned shift = span > 2 * bits ? span - 2 * bits : 0, values = 1u << bits;
  const auto coarse = [=](Item item) { return (item.rank - lowest) >> shift; };

  std::vector<std::uint32_t> starts(2 * values);
  std::uint32_t *const low = starts.data(), *const high = low + values;
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t digits = coarse(items[i]);
    ++low[digits & (values - 1)], ++high[digits >> bits];
  }
  for (std::uint32_t i = 0, lowTotal = 0, highTotal = 0; i < values; ++i)
    lowTotal += std::exchange(low[i], lowTotal), highTotal += std::exchange(high[i], highTotal);
  for (std::size_t i = 0; i < count; ++i) {
    const Item item = items[i];
    spare[low[coarse(item) & (values - 1)]++] = item;
  }
  for (std::size_t i = 0; i < count; ++i) {
    const Item item = spare[i];
    items[high[coarse(item) >> bits]++] = item;
  }

  for (std::size_t i = 1; shift > 0 && i < count; ++i) {
    const Item item = items[i];
    if (item.rank >= items[i - 1].rank)
      continue;
    std::size_t at = i;
    for (; at > 0 && item.rank < items[at - 1].rank; --at)
      items[at] = items[at - 1];
    items[at] = item;
    if (i - at > kFew) { // Insertion would take quadratic time over these.
      while (at > 0 && coarse(items[at - 1]) == coarse(item))
        --at;
      while (i + 1 < count && coarse(items[i + 1]) == coarse(item))
        ++i;
      sortByRank(items + at, spare, i + 1 - at);
    }
  }
}

class Sorter {
public:
  Sorter(std::size_t batch, std::size_t n, popops::TopKParams params) : batch(batch), n(n), params(params) {}

  template <class T> void run(const char *from, char *topKeys, char *positions) {
    const std::size_t k = params.k;
    for (std::size_t b = 0; b < batch; ++b) {
      const T *keys = reinterpret_cast<const T *>(from) + b * n;
      T *top = reinterpret_cast<T *>(topKeys) + b * k;
      unsigned *at = reinterpret_cast<unsigned *>(positions) + b * k;
      select(keys, at);
      if (params.sortOrder == (params.largest ? popops::SortOrder::ASCENDING : popops::SortOrder::DESCENDING))
        std::stable_sort(at, at + k, [&](unsigned x, unsigned y) {
          return rankOf(keys[params.largest ? x : y]) < rankOf(keys[params.largest ? y : x]);
        });
      std::transform(at, at + k, top, [keys](unsigned position) { return keys[position]; });
    }
  }

private:
  // Writes the positions of the best k, best first.
  template <class T> void select(const T *keys, unsigned *best) {
    const std::uint32_t flip = params.largest ? ~0u : 0u, count = n;
    // Without stableSort, ties may come in any order. Reversing them shows an op that counts on one.
    const std::uint32_t first = params.stableSort ? 0 : count - 1, stride = params.stableSort ? 1 : -1;
    items.resize(count);
    spare.resize(count);
    masked.resize(count);
    // Masked inputs are mostly one key, which sorts last. Setting it aside leaves little to sort. A sample finds it.
    std::uint32_t mask = 0;
    for (std::uint32_t i = 0; i < count; i += 61)
      mask = std::max(mask, rankOf(keys[i]) ^ flip);

    Item *end = items.data();
    unsigned *maskedEnd = masked.data();
    for (std::uint32_t i = 0, position = first; i < count; ++i, position += stride) {
      const Item item{rankOf(keys[position]) ^ flip, position};
      if (item.rank == mask)
        *maskedEnd++ = position;
      else
        *end++ = item;
    }
    sortByRank(items.data(), spare.data(), end - items.data());

    // The sample may have missed keys that are worse still; they follow the ones set aside.
    const Item *item = items.data();
    unsigned *const bestEnd = best + params.k;
    while (best != bestEnd && item != end && item->rank < mask)
      *best++ = item++->position;
    best = std::copy_n(masked.data(), std::min(maskedEnd - masked.data(), bestEnd - best), best);
    while (best != bestEnd)
      *best++ = item++->position;
  }

  std::size_t batch, n;
  popops::TopKParams params;
  std::vector<Item> items, spare;
  std::vector<unsigned> masked;
};

} // namespace
} // namespace ipu_host

namespace popops {

std::pair<poplar::Tensor, poplar::Tensor> topKWithPermutation(poplar::Graph &graph, poplar::program::Sequence &prog,
                                                              const poplar::Tensor &t, const TopKParams &params,
                                                              const poplar::DebugContext &debugContext) {
  using namespace ipu_host;
  const auto name = poplar::DebugContext(debugContext, "topK").getPathName();
  const auto type = t.elementType();
  const auto method = type == poplar::FLOAT          ? &Sorter::run<float>
                      : type == poplar::HALF         ? &Sorter::run<half>
                      : type == poplar::INT          ? &Sorter::run<int>
                      : type == poplar::UNSIGNED_INT ? &Sorter::run<unsigned>
                                                     : nullptr;
  auto shape = t.shape();
  if (!method || shape.empty() || shape.back() == 0 || params.k > shape.back())
    fail(name, " cannot take the top ", params.k, " of tensor '", t.view().name(), "', ", type, ' ', shapeText(shape));
  const std::size_t n = std::exchange(shape.back(), params.k), batch = t.numElements() / n;
  const unsigned tiles = graph.getTarget().getNumTiles();
  const auto keys = graph.addVariable(type, shape, poplar::VariableMappingMethod::LINEAR, name + "/keys");
  const auto positions = graph.clone(poplar::UNSIGNED_INT, keys, name + "/positions");
  const auto run = [sorter = std::make_shared<Sorter>(batch, n, params), method](const LibraryCall::Arguments &reads,
                                                                                 const LibraryCall::Arguments &writes) {
    ((*sorter).*method)(reads[0], writes[0], writes[1]);
  };
  // A step's keys and positions are live together with those of the step before.
  const std::size_t scratch = 16 * ceilDiv(t.numElements(), tiles);
  prog.add(libraryProgram(name, {{t}, {keys, positions}, run, bitonicCost(batch, n, params.k, tiles), scratch}));
  return {keys, positions};
}

} // namespace popops
