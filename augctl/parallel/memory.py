"""Measure the memory that is available to this process."""

from pathlib import Path

import psutil

# The keys are the controller names in /proc/self/cgroup, for cgroup v2 and v1. The values are the
# subdirectory of the mount point, the limit file, the usage file and the prefix of the keys in memory.stat.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_available_bytes(
    cgroup_file: Path = Path("/proc/self/cgroup"), mount_point: Path = Path("/sys/fs/cgroup")
) -> int:
    """Return the available memory in bytes, within the cgroup limits of a container or batch job."""
    available_bytes = int(psutil.virtual_memory().available)
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        subdirectory, limit_file, usage_file, prefix = CGROUP_FILES[controller]
        for ancestor in (Path(group), *Path(group).parents):
            directory = mount_point / subdirectory / ancestor.relative_to("/")
            try:
                tokens = (directory / "memory.stat").read_text().split()
                stats = dict(zip(tokens[::2], tokens[1::2], strict=True))
                # The usage includes the page cache, all of which the kernel can reclaim.
                reclaimable = sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                available_bytes = min(available_bytes, limit - usage + reclaimable)
            except OSError, ValueError:  # The group is not mounted here, or its limit is "max".
                continue
    return available_bytes
