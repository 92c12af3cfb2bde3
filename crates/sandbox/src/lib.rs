//! A strict STS emulator with faults, for the demo and the tests.
