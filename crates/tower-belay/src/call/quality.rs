named_enum! {
    /// How good a backend's answers are, best first.
    Quality {
        /// As good as the primary's.
        Full = "full",
        /// Usable, but weaker or older.
        Degraded = "degraded",
        /// The least that keeps the caller going. A default is always this.
        Minimal = "minimal",
    }
}
