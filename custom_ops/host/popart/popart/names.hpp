#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace popart {

using Shape = std::vector<int64_t>;
using OpId = int;
using Rank = int;
using InIndex = int;
using OutIndex = int;
using TensorId = std::string;
using OpDomain = std::string;
using OpType = std::string;
using OpVersion = unsigned;

namespace view {
class Region;
using Regions = std::vector<Region>;
using RegMap = std::function<Regions(const Region &)>;
} // namespace view

} // namespace popart
