"""What TF-Agents programs and objects need beyond the public classes. Not public."""
