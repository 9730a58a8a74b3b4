//! What the standard `OTEL_*` variables say about each signal.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Traces,
    Metrics,
}

impl Signal {
    /// Where it is to be sent, if anywhere.
    pub fn endpoint(self) -> Option<String> {
        let is_disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let names_otlp = |list: String| list.split(',').any(|exporter| exporter.trim().eq_ignore_ascii_case("otlp"));
        let is_wanted = variable(&format!("OTEL_{}_EXPORTER", self.name())).is_none_or(names_otlp);
        self.option("ENDPOINT").filter(|_| is_wanted && !is_disabled)
    }

    /// An option of the exporter. The signal's own variable beats the common one.
    pub fn option(self, option: &str) -> Option<String> {
        variable(&format!("OTEL_EXPORTER_OTLP_{}_{option}", self.name()))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{option}")))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Traces => "TRACES",
            Self::Metrics => "METRICS",
        }
    }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
