//! How much memory a container lets the process use.

use std::path::Path;

/// The least limit of the process's control groups and of those above them, in bytes.
pub fn memory_of_cgroup() -> Option<usize> {
    least_limit(&std::fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

/// Each line of `groups` is a number, some controllers and a path. Version 2 names no controllers.
fn least_limit(groups: &str, mount: &Path) -> Option<usize> {
    let limit = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_on_the_way_up_counts() {
        let mount = tempfile::tempdir().unwrap();
        let limits = [("memory.max", "max"), ("job/memory.max", "700"), ("job/rank/memory.max", "900")];
        for (file, limit) in limits.into_iter().chain([("memory/memory.limit_in_bytes", "500")]) {
            std::fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.path().join(file), format!("{limit}\n")).unwrap();
        }
        assert_eq!(least_limit("0::/job/rank\n", mount.path()), Some(700));
        assert_eq!(least_limit("3:cpu:/\n4:memory:/not/mounted/here\n", mount.path()), Some(500));
        assert_eq!(least_limit("0::/\n", mount.path()), None);
    }
}
