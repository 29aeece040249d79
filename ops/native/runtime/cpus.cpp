#include "cpus.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>
#include <thread>

namespace recexport {
namespace {

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

bool lists_cpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

// The process's cgroup, from a line such as "0::/path" for version 2, or "3:cpu,cpuacct:/path" for version 1.
std::string own_cgroup(bool is_v2) {
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, controllers, path; getline(getline(getline(file, id, ':'), controllers, ':'), path);) {
    if (is_v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return "";
}

// mountinfo writes a space or a backslash in octal, as \040.
std::string unescaped(std::string path) {
  for (std::size_t at = 0; (at = path.find('\\', at)) != path.npos; ++at) {
    path.replace(at, 4, 1, char(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return path;
}

// No limit is written as "max" in version 2, and as -1 in version 1.
double quota_in(const std::string& folder, bool is_v2) {
  long long time = 0, period = 0;
  if (is_v2) std::ifstream(folder + "cpu.max") >> time >> period;
  else std::ifstream(folder + "cpu.cfs_quota_us") >> time, std::ifstream(folder + "cpu.cfs_period_us") >> period;
  return time > 0 && period > 0 ? double(time) / double(period) : kNoQuota;
}

// The least quota of the process's cgroup and its ancestors, as far as a mount of the cgroup `root` shows them.
double quota_under(const std::string& mount, std::string root, bool is_v2) {
  if (root != "/") root += '/';
  const std::string path = own_cgroup(is_v2) + '/';
  if (path.rfind(root, 0) != 0 || path.find("/../", root.size() - 1) != path.npos) return kNoQuota;
  const std::string below = path.substr(root.size() - 1);
  double least = kNoQuota;
  for (std::size_t end = 0; end != below.npos; end = below.find('/', end + 1)) {
    least = std::min(least, quota_in(mount + below.substr(0, end + 1), is_v2));
  }
  return least;
}

int allowed_cpus() {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, int(std::thread::hardware_concurrency()));
}

}  // namespace

double cpu_quota() noexcept try {
  double least = kNoQuota;
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; getline(mounts, line);) {
    // "id parent device root mount ... - type source options"
    const std::size_t dash = line.find(" - cgroup");
    if (dash == line.npos) continue;
    const bool is_v2 = line.compare(dash, 11, " - cgroup2 ") == 0;
    if (!is_v2 && !lists_cpu(line.substr(line.rfind(' ') + 1))) continue;
    std::string skipped, root, mount;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> mount;
    least = std::min(least, quota_under(unescaped(mount), unescaped(root), is_v2));
  }
  return least;
} catch (const std::exception&) {  // out of memory
  return kNoQuota;
}

int usable_cpus() noexcept { return int(std::min<double>(allowed_cpus(), std::ceil(cpu_quota()))); }

}  // namespace recexport
