//! The suites are the test binaries under `tests/`. `docs/testing.md` says what each rig shows.
