//! Exports spans through OpenTelemetry.
