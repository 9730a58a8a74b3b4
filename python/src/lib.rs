//! The extension module behind the stoker package.
