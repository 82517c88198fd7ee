#pragma once

#include <poplar/ProfileValue.hpp>
#include <poplar/StringRef.hpp>
#include <string>

namespace poplar {

class SourceLocation {
public:
  static SourceLocation Current() { return {}; }
};

class DebugContext;

class DebugInfo {
public:
  DebugInfo(const DebugContext &debugContext, std::string layer);
  std::string getPathName() const { return path; }

private:
  std::string path;
};

class DebugNameAndId {
public:
  DebugNameAndId(std::string name = "") : path(std::move(name)) {}
  DebugNameAndId(const char *name) : path(name) {}
  DebugNameAndId(const DebugNameAndId &parent, std::string name)
      : path(parent.path.empty() || name.empty() ? parent.path + name : parent.path + "/" + name) {}
  DebugNameAndId(const DebugInfo &info, std::string name = "") : DebugNameAndId(info.getPathName(), name) {}
  std::string getPathName() const { return path; }

private:
  std::string path;
};

class DebugContext {
public:
  DebugContext() = default;
  DebugContext(const char *name) : id(name) {}
  DebugContext(std::string name) : id(std::move(name)) {}
  DebugContext(const DebugNameAndId &parent, std::string name = "") : id(parent, std::move(name)) {}
  DebugContext(const DebugContext &parent, std::string name) : id(parent.id, std::move(name)) {}
  DebugContext(const DebugInfo &info, std::string name = "") : id(info, std::move(name)) {}
  DebugContext(DebugContext &&) = default; // As in Poplar, a context moves and is never copied.
  std::string getPathName() const { return id.getPathName(); }

private:
  DebugNameAndId id;
};

inline DebugInfo::DebugInfo(const DebugContext &debugContext, std::string) : path(debugContext.getPathName()) {}

} // namespace poplar
