// Ops include this header without using it. The stand-in has none of its own names.
#pragma once

#include <popart/op.hpp>
