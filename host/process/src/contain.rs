//! Turns a panic into a fault.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
    static LAST_PLACE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `work`. A panic prints nothing, since whoever gets the fault reports it, unless `RUST_BACKTRACE` asks.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(silence_contained_panics);
    let outer = CONTAINED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CONTAINED.set(outer);
    result.map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        format!("panic at {}: {}", LAST_PLACE.take(), message.unwrap_or("no message"))
    })
}

fn silence_contained_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        LAST_PLACE.set(info.location().map(ToString::to_string).unwrap_or_default());
        if !CONTAINED.get() || std::env::var_os("RUST_BACKTRACE").is_some() {
            print(info);
        }
    }));
}
