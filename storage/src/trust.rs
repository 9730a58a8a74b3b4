//! The cache holds machine code, so whoever can write to it can run code as us.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

#[derive(Clone, Copy, Debug)]
pub struct User {
    uid: u32,
    gid: u32,
}

impl User {
    #[allow(unsafe_code, reason = "std has no way to ask who we are")]
    pub fn current() -> Self {
        // SAFETY: neither call takes an argument or can fail.
        unsafe { Self { uid: libc::geteuid(), gid: libc::getegid() } }
    }

    /// How someone else could change this file or folder, if they could.
    pub fn exposure(self, about: &Metadata) -> Option<&'static str> {
        self.exposure_of(about.uid(), about.gid(), about.mode())
    }

    fn exposure_of(self, owner: u32, group: u32, mode: u32) -> Option<&'static str> {
        // Many distributions give each user a group of their own, with the same number, and a umask of 002.
        let group_is_ours_alone = group == self.gid && group == self.uid && group != 0;
        if owner != self.uid && owner != 0 {
            Some("belongs to another user")
        } else if mode & 0o002 != 0 {
            Some("can be written by every user")
        } else if mode & 0o020 != 0 && !group_is_ours_alone {
            Some("can be written by its group")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::User;

    #[test]
    fn only_we_and_root_may_write() {
        let user = User { uid: 1000, gid: 1000 };
        assert_eq!(user.exposure_of(1000, 1000, 0o775), None);
        assert_eq!(user.exposure_of(0, 0, 0o755), None);
        assert_eq!(user.exposure_of(1001, 1000, 0o700), Some("belongs to another user"));
        assert_eq!(user.exposure_of(1000, 100, 0o775), Some("can be written by its group"));
        assert_eq!(user.exposure_of(1000, 1000, 0o1777), Some("can be written by every user"));
        assert_eq!(User { uid: 0, gid: 0 }.exposure_of(0, 0, 0o775), Some("can be written by its group"));
    }
}
