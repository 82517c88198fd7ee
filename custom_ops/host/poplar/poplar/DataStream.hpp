#pragma once

namespace poplar {

class DataStream {};

} // namespace poplar
