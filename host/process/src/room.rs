//! Whether the process's limits leave room for a compile. The job comes first, and Rust cannot recover from a failed
//! allocation, so no compile starts near a limit.

use std::fs;

/// What the first compile needs, with the stacks and malloc arenas of our threads, and what each later one does.
const ADDRESS_MIB: [u64; 2] = [2048, 512];
const DESCRIPTORS: [u64; 2] = [96, 48];

/// What there is too little of, in words.
pub fn lack(has_started: bool) -> Option<String> {
    let (mib, descriptors) = (ADDRESS_MIB[usize::from(has_started)], DESCRIPTORS[usize::from(has_started)]);
    if limit(libc::RLIMIT_AS).is_some_and(|bytes| (bytes >> 20) < mapped_mib().unwrap_or(0) + mib) {
        return Some(format!("`ulimit -v` leaves less than {mib} MiB"));
    }
    let open = || fs::read_dir("/proc/self/fd").map_or(0, |entries| entries.count() as u64);
    let is_short = limit(libc::RLIMIT_NOFILE).is_some_and(|most| most < open() + descriptors);
    is_short.then(|| format!("`ulimit -n` leaves fewer than {descriptors} file descriptors"))
}

fn mapped_mib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"))?;
    Some(size.trim_end_matches("kB").trim().parse::<u64>().ok()? >> 10)
}

#[allow(unsafe_code, reason = "std cannot read a resource limit")]
fn limit(resource: libc::__rlimit_resource_t) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it only fills in `limit`.
    unsafe { libc::getrlimit(resource, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
