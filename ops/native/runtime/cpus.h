// How many CPUs this process has. A container sees all of its host's, and may be given the time of only a few.
#pragma once

namespace recexport {

// The CPUs' worth of time that the process's cgroups allow it, or infinity. It reads several files.
double cpu_quota() noexcept;

// The default number of threads: the CPUs in the affinity mask, or the quota rounded up if that is less.
int usable_cpus() noexcept;

}  // namespace recexport
