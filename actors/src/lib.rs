//! The five actors of the compile pipeline.
