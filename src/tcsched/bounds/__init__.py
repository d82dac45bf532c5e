"""Everything that uses isl: access regions and proofs."""
