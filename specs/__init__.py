"""The data_specs that the programs in drivers/ and benchmarks/ share."""
