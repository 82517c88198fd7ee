// Often included and seldom used. The stand-in has none of its functions, which change how floats round and trap.
#pragma once

#include <poplar/Graph.hpp>
