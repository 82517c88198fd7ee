#pragma once

#include <popart/patterns/pattern.hpp>

namespace popart {

void registerPattern(const std::string &name, bool enabled, bool mandatory, std::shared_ptr<PreAliasPattern> pattern);

template <class PATTERN> class PatternCreator {
public:
  PatternCreator(std::string name, bool enabled = true, bool mandatory = false) {
    registerPattern(name, enabled, mandatory, std::make_shared<PATTERN>());
  }
};

} // namespace popart
