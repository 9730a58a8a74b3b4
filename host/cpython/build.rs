//! Tells the code which CPython it is built for, since an older one lacks some symbols.

fn main() {
    pyo3_build_config::use_pyo3_cfgs();
}
