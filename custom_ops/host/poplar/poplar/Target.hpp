#pragma once

#include <cstddef>
#include <poplar/Type.hpp>

namespace poplar {

enum class TargetType { IPU, IPU_MODEL, CPU };

// One Mk2 IPU, with any number of tiles.
class Target {
public:
  explicit Target(unsigned tiles) : tiles(tiles) {}
  unsigned getNumIPUs() const { return 1; }
  unsigned getNumTiles() const { return tiles; }
  unsigned getTilesPerIPU() const { return tiles; }
  unsigned getNumWorkerContexts() const { return ipu_host::kWorkers; }
  unsigned getBytesPerTile() const { return 638976; }
  unsigned getExchangeBytesPerCycle() const { return 4; }
  unsigned getDataPathWidth() const { return 64; }
  unsigned getAtomicStoreGranularity() const { return 4; }
  unsigned getFloatVectorWidth() const { return 2; }
  unsigned getHalfVectorWidth() const { return 4; }
  TargetType getTargetType() const { return TargetType::IPU; }
  std::size_t getTypeSize(const Type &type) const;
  unsigned getVectorWidth(const Type &type) const { return 8 / getTypeSize(type); }

private:
  unsigned tiles;
};

} // namespace poplar
